"""What the protocols' replies share: one record of the events, from which both forms are built."""

import secrets
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar

from longstride.server.backend import Event, Finished, ScoredToken, Started, Text
from longstride.server.errors import ApiError
from longstride.server.protocols.fields import Json


@dataclass
class Choice:
    texts: list[str] = field(default_factory=list)
    logprobs: list[ScoredToken] = field(default_factory=list)
    finished: Finished | None = None

    @property
    def text(self) -> str:
        return "".join(self.texts)

    @property
    def end(self) -> Finished:
        assert self.finished is not None
        return self.finished


@dataclass(frozen=True)
class Usage:
    prompt: int
    cached: int
    generated: int


class Reply(ABC):
    """A stream is `opening`, `stream` for each event, and `closing` or `failure`.

    An unstreamed reply is `record` for each event, and `whole`.
    """

    id_prefix: ClassVar[str]
    names_events: ClassVar[bool] = True  # each chunk's type is also its server-sent event's name
    terminator: ClassVar[str] = ""

    def __init__(self, model: str, started: Started) -> None:
        self.id = new_id(self.id_prefix)
        self.created = int(time.time())
        self.model = model
        self.started = started
        self.choices = [Choice() for _ in range(len(started.prompt_tokens) * started.params.n)]

    def record(self, event: Event) -> None:
        if isinstance(event, Text):
            choice = self.choices[event.index]
            choice.texts.append(event.text)
            choice.logprobs += event.logprobs
        elif isinstance(event, Finished):
            self.choices[event.index].finished = event

    def stream(self, event: Event) -> list[Json]:
        self.record(event)
        return self.chunks(event)

    @abstractmethod
    def opening(self) -> list[Json]: ...

    @abstractmethod
    def chunks(self, event: Event) -> list[Json]:
        """Called for every token: keep it light."""

    @abstractmethod
    def closing(self) -> list[Json]: ...

    @abstractmethod
    def failure(self, error: ApiError) -> list[Json]: ...

    @abstractmethod
    def whole(self) -> Json: ...

    def usage(self) -> Usage:
        """A prompt counts once, however many samples it has."""
        first_samples = self.choices[:: self.started.params.n]
        return Usage(
            sum(self.started.prompt_tokens),
            sum(choice.end.cached_tokens for choice in first_samples),
            sum(choice.end.tokens for choice in self.choices),
        )

    def extensions(self) -> Json:
        """Our own top-level fields, for a finished reply or its last chunk."""
        each = [choice.end.speculation for choice in self.choices]
        totals = {name: sum(getattr(one, name) for one in each) for name in ("steps", "drafted", "accepted")}
        # Each prompt of an unseeded batch draws a seed of its own.
        seed = {"seed": self.started.params.seed} if len(self.started.prompt_tokens) == 1 else {}
        return {"speculation": totals, **seed}


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def token_logprobs(tokens: list[ScoredToken]) -> list[Json]:
    """As chat completions and responses both give them."""
    return [_token(token) | {"top_logprobs": [_token(other) for other in token.top]} for token in tokens]


def _token(token: ScoredToken) -> Json:
    return {"token": token.text, "logprob": token.logprob, "bytes": list(token.data)}
