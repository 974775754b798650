"""What the protocols' replies share: each choice's completion, usage, and our own fields."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import ClassVar

from longstride.protocols.errors import ApiError
from longstride.protocols.fields import Json
from longstride.sampling import TokenLogprob
from longstride.session.events import Completion, Piece, Started


@dataclass(frozen=True)
class Usage:
    prompt: int
    cached: int
    generated: int
    reasoning: int


class Reply(ABC):
    """One answer in a wire format.

    A stream is `opening`, `stream` for each piece, and `closing` or `failure`. An unstreamed reply is
    `collect` and then `whole`.
    """

    id_prefix: ClassVar[str]
    names_events: ClassVar[bool] = True  # each chunk's type is also its server-sent event's name
    terminator: ClassVar[str] = ""
    content_type: ClassVar[str] = "text/event-stream; charset=utf-8"  # of a stream

    def __init__(self, model: str, started: Started) -> None:
        self.id = self.id_prefix + started.id
        self.created = int(time.time())
        self.model = model
        self.started = started
        self.params = started.params[0]  # over the wire, prompts differ only in their seeds
        self.choices = len(started.prompts) * self.params.n
        self.results: dict[int, Completion] = {}

    async def collect(self, batches: AsyncIterator[list[Piece]]) -> None:
        async for pieces in batches:
            self.results.update((piece.index, piece.completion) for piece in pieces if piece.completion)

    def stream(self, piece: Piece) -> list[Json]:
        if piece.completion:
            self.results[piece.index] = piece.completion
        return self.chunks(piece)

    def frame(self, chunk: Json) -> tuple[str, str]:
        """Returns what goes before and after a chunk's JSON in a stream."""
        return f"event: {chunk['type']}\ndata: " if self.names_events else "data: ", "\n\n"

    @abstractmethod
    def opening(self) -> list[Json]: ...

    @abstractmethod
    def chunks(self, piece: Piece) -> list[Json]:
        """Called for every step: keep it light."""

    @abstractmethod
    def keep_alive(self) -> list[Json]:
        """Events with no news, for a silent stream. Clients time out in spite of mere comments."""

    @abstractmethod
    def closing(self) -> list[Json]: ...

    @abstractmethod
    def failure(self, error: ApiError) -> list[Json]: ...

    @abstractmethod
    def whole(self) -> Json: ...

    def usage(self) -> Usage:
        """The counts of tokens. A prompt counts once, however many samples it has."""
        return Usage(
            sum(map(len, self.started.prompts)),
            sum(self.results[index].cached_tokens for index in range(0, self.choices, self.params.n)),
            sum(len(result.token_ids) for result in self.results.values()),
            sum(result.reasoning_tokens for result in self.results.values()),
        )

    def extensions(self) -> Json:
        """Our own top-level fields, for a finished reply or its last chunk."""
        each = [result.speculation for result in self.results.values()]
        totals = {name: sum(getattr(one, name) for one in each) for name in ("steps", "drafted", "accepted")}
        # Each prompt of an unseeded batch draws a seed of its own.
        seed = {"seed": self.params.seed} if len(self.started.prompts) == 1 else {}
        return {"speculation": totals, **seed}


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def token_logprobs(tokens: list[TokenLogprob]) -> list[Json]:
    """Logprobs as chat completions and responses both give them."""
    return [_token(token) | {"top_logprobs": [_token(other) for other in token.top]} for token in tokens]


def _token(token: TokenLogprob) -> Json:
    return {"token": token.text, "logprob": token.logprob, "bytes": list(token.data)}
