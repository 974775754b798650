"""What the server asks of a session, or of replicas that stand for one. All that crosses here pickles."""

from collections import Counter
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field, replace
from typing import Protocol, TypeAlias, TypeVar

from longstride.session.events import Piece, Started
from longstride.session.query import Prompt, Query

K = TypeVar("K")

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
    running: int = 0
    waiting: int = 0
    prefill_read: int = 0  # tokens, of the prompts that are being read
    prefill_total: int = 0
    pages_used: int = 0
    pages_cached: int = 0
    pages_free: int = 0
    preemptions: int = 0
    generated_tokens: int = 0
    decode_steps: int = 0  # one for each sequence in each step
    drafted: dict[str, int] = field(default_factory=dict)
    accepted: dict[str, int] = field(default_factory=dict)
    # By drafter and state: "working", or why it was idle.
    drafter_steps: dict[tuple[str, str], int] = field(default_factory=dict)
    replicas: int | None = None  # that take requests, if there are any but this process's engine
    failovers: int = 0

    def after(self, earlier: "Stats") -> "Stats":
        """Returns these stats with the counts of an earlier engine added, so that counters never fall."""
        return replace(
            self,
            preemptions=earlier.preemptions + self.preemptions,
            generated_tokens=earlier.generated_tokens + self.generated_tokens,
            decode_steps=earlier.decode_steps + self.decode_steps,
            drafted=_summed(earlier.drafted, self.drafted),
            accepted=_summed(earlier.accepted, self.accepted),
            drafter_steps=_summed(earlier.drafter_steps, self.drafter_steps),
        )

    def at_rest(self) -> "Stats":
        """Returns the counts alone, as of an engine that has gone."""
        return Stats().after(self)


def _summed(first: dict[K, int], second: dict[K, int]) -> dict[K, int]:
    total = Counter(first)
    total.update(second)  # which keeps counts of zero, as + would not
    return dict(total)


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

    def close(self) -> None: ...
