"""All that the HTTP layer knows of an engine. What crosses here, errors included, is plain picklable data."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

from longstride.engine.results import FinishReason, Speculation
from longstride.sampling import SamplingParams
from longstride.text.tools import Tool


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, Any]]
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    answer_start: str = ""
    tools: list[Tool] = field(default_factory=list)  # that the prompt shows


@dataclass(frozen=True)
class RawText:
    text: str
    add_special_tokens: bool = True


Prompt: TypeAlias = Chat | RawText | list[int]


@dataclass(frozen=True)
class ToolUse:
    """The calls that an answer may make."""

    tools: list[Tool]
    required: bool
    parallel: bool


@dataclass(frozen=True)
class Query:
    """A request in any protocol. Its choices are numbered by prompt, then by sample."""

    prompts: list[Prompt]
    params: SamplingParams
    cache_salt: str | None = None
    streamed: bool = False  # if not, events between a choice's first and last may be held back
    echo: bool = False  # each choice's text opens with its prompt
    tool_use: ToolUse | None = None

    @property
    def choices(self) -> int:
        return len(self.prompts) * self.params.n


@dataclass(frozen=True, slots=True)
class ScoredToken:
    text: str
    data: bytes
    characters: int  # that start in this token, in the choice's text
    logprob: float | None  # None for a prompt's first token
    top: tuple["ScoredToken", ...] = ()


@dataclass(frozen=True, slots=True)
class Started:
    """The query is valid and queued."""

    prompt_tokens: list[int]  # a count for each prompt
    params: SamplingParams  # the first prompt's, with the model's defaults and a seed


@dataclass(frozen=True, slots=True)
class Text:
    index: int
    text: str
    logprobs: list[ScoredToken]  # of every token since the last, those of reasoning and calls included


@dataclass(frozen=True, slots=True)
class Thought:
    index: int
    text: str


@dataclass(frozen=True, slots=True)
class CallBegun:
    index: int
    name: str


@dataclass(frozen=True, slots=True)
class Arguments:
    """More of the open call's JSON."""

    index: int
    text: str


@dataclass(frozen=True, slots=True)
class CallEnded:
    """A call that was cut short has no end, and its choice finishes with `length`."""

    index: int


@dataclass(frozen=True, slots=True)
class Finished:
    index: int
    reason: FinishReason
    stop_reason: str | int | None
    tokens: int
    cached_tokens: int
    speculation: Speculation
    decode_seconds: float  # from its first token to its last
    reasoning_tokens: int
    accepted_prediction_tokens: int
    rejected_prediction_tokens: int


Event: TypeAlias = Started | Text | Thought | CallBegun | Arguments | CallEnded | Finished


@dataclass(frozen=True, kw_only=True)
class Stats:
    running: int
    waiting: int
    pages_used: int
    pages_cached: int
    pages_free: int
    preemptions: int
    generated_tokens: int
    decode_steps: int  # one for each sequence in each step
    drafted: dict[str, int]
    accepted: dict[str, int]
    replicas: int | None = None  # that take requests, if there are any but this process's engine
    failovers: int = 0


class Backend(Protocol):
    """Called from one event loop, which it never blocks. Bad input raises RequestError or ApiError."""

    name: str
    context: int
    has_chat_template: bool

    def generate(self, query: Query) -> AsyncGenerator[list[Event], None]:
        """Yields `Started` alone, then all that has happened since it was last asked, until each choice ends.

        The second list comes with the first token, and is empty if that has no text yet. Closing the
        generator cancels the query. One that is not being read holds a bounded backlog.
        """

    def check_health(self) -> None:
        """Raises a 503 while there is no engine to answer."""

    async def tokenize(self, prompt: Prompt) -> list[int]: ...

    async def detokenize(self, tokens: list[int]) -> str: ...

    async def stats(self) -> Stats: ...
