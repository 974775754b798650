"""What the protocols' replies share: one record of the events, from which both forms are built."""

import secrets
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar, Literal

from longstride.protocols.fields import Json
from longstride.server.backend import (
    Arguments,
    CallBegun,
    CallEnded,
    Event,
    Finished,
    ScoredToken,
    Started,
    Text,
    Thought,
)
from longstride.server.errors import ApiError


@dataclass
class Part:
    """A stretch of reasoning or of text, or one call, whose text is its arguments."""

    kind: Literal["reasoning", "text", "call"]
    id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    is_whole: bool = False

    @property
    def text(self) -> str:
        return "".join(self.pieces)


@dataclass
class Choice:
    parts: list[Part] = field(default_factory=list)
    calls: list[Part] = field(default_factory=list)
    logprobs: list[ScoredToken] = field(default_factory=list)
    finished: Finished | None = None

    def begin(self, part: Part) -> None:
        if self.parts and self.parts[-1].kind != "call":
            self.parts[-1].is_whole = True
        self.parts.append(part)
        if part.kind == "call":
            self.calls.append(part)

    def add(self, kind: Literal["reasoning", "text"], text: str) -> None:
        if not self.parts or self.parts[-1].kind != kind:
            self.begin(Part(kind))
        self.parts[-1].pieces.append(text)

    def finish(self, finished: Finished) -> None:
        self.finished = finished
        if not self.parts:
            self.begin(Part("text"))
        if self.parts[-1].kind != "call":
            self.parts[-1].is_whole = finished.reason == "stop"

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.parts if part.kind == "text")

    @property
    def reasoning(self) -> str:
        return "".join(part.text for part in self.parts if part.kind == "reasoning")

    @property
    def end(self) -> Finished:
        assert self.finished is not None
        return self.finished


@dataclass(frozen=True)
class Usage:
    prompt: int
    cached: int
    generated: int
    reasoning: int


class Reply(ABC):
    """A stream is `opening`, `stream` for each event, and `closing` or `failure`.

    An unstreamed reply is `record` for each event, and `whole`.
    """

    id_prefix: ClassVar[str]
    call_prefix: ClassVar[str] = "call_"
    names_events: ClassVar[bool] = True  # each chunk's type is also its server-sent event's name
    terminator: ClassVar[str] = ""

    def __init__(self, model: str, started: Started) -> None:
        self.id = new_id(self.id_prefix)
        self.created = int(time.time())
        self.model = model
        self.started = started
        self.choices = [Choice() for _ in range(len(started.prompt_tokens) * started.params.n)]

    def record(self, event: Event) -> None:
        if isinstance(event, Started):
            return
        choice = self.choices[event.index]
        match event:
            case Text():
                choice.logprobs += event.logprobs
                if event.text:
                    choice.add("text", event.text)
            case Thought():
                choice.add("reasoning", event.text)
            case Arguments():
                choice.calls[-1].pieces.append(event.text)
            case CallBegun():
                choice.begin(Part("call", new_id(self.call_prefix), event.name))
            case CallEnded():
                choice.calls[-1].is_whole = True
            case Finished():
                choice.finish(event)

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
            sum(choice.end.reasoning_tokens for choice in self.choices),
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
