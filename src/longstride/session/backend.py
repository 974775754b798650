"""What the server asks of a session, or of replicas that stand for one. All that crosses here pickles."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Protocol, TypeAlias

from longstride.session.events import Piece, Started
from longstride.session.query import Prompt, Query

Generation: TypeAlias = tuple[Started, AsyncIterator[list[Piece]]]


@dataclass(frozen=True)
class ResumeState:
    """What a reader has had of a query, from which another engine can finish it."""

    started: Started
    pieces: dict[int, list[Piece]] = field(default_factory=dict)  # of the choices that are under way
    finished: set[int] = field(default_factory=set)

    def record(self, piece: Piece) -> None:
        if piece.prompt_read is None:
            self.pieces.setdefault(piece.index, []).append(piece)
        if piece.completion:
            del self.pieces[piece.index]
            self.finished.add(piece.index)


@dataclass(frozen=True, kw_only=True)
class Stats:
    running: int
    waiting: int
    prefill_read: int  # tokens, of the prompts that are being read
    prefill_total: int
    pages_used: int
    pages_cached: int
    pages_free: int
    preemptions: int
    generated_tokens: int
    decode_steps: int  # one for each sequence in each step
    drafted: dict[str, int]
    accepted: dict[str, int]
    drafter_steps: dict[tuple[str, str], int]  # by drafter and state: "working", or why it was idle
    replicas: int | None = None  # that take requests, if there are any but this process's engine
    failovers: int = 0


class Backend(Protocol):
    """Called from an event loop, which it never blocks. Bad input raises RequestError."""

    name: str
    context: int
    has_chat_template: bool

    def generate(self, query: Query) -> AbstractAsyncContextManager[Generation]:
        """Checks a query, and gives its pieces in batches: each choice's news since the last batch.

        A choice that fails raises its error. Leaving the context cancels the query, and one that is not
        being read holds a bounded backlog.
        """

    def check_health(self) -> None:
        """Raises while there is no engine to answer."""

    async def tokenize(self, prompt: Prompt) -> list[int]: ...

    async def detokenize(self, tokens: list[int]) -> str: ...

    async def stats(self) -> Stats: ...
