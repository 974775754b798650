"""The one request type. It is plain data that pickles, so it can travel to a replica."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from longstride.pictures import Source
from longstride.sampling import SamplingParams
from longstride.text.tools import Tool


@dataclass(frozen=True)
class Call:
    """A tool call in the history. Its arguments should be an object, or the JSON text of one."""

    id: str
    name: str
    arguments: object


@dataclass(frozen=True)
class Attachment:
    """A picture, a sound or a file in a message."""

    kind: str  # as the client called it
    field: str  # where it was, for errors
    picture: Source | None = dataclasses.field(default=None, repr=False, compare=False)  # if it is one

    @property
    def place(self) -> str:
        """The whole block's place in the body."""
        return self.field.removesuffix(".type")


Part: TypeAlias = str | Attachment


@dataclass(frozen=True)
class Message:
    """One message, as the client sent it."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    parts: Sequence[Part] = ()
    reasoning: str = ""
    calls: Sequence[Call] = ()
    call_id: str | None = None  # of the call that a tool's message answers
    name: str | None = None


@dataclass(frozen=True)
class ToolChoice:
    """The calls that an answer may make. `names` narrows them and not the prompt, which then stays cached."""

    mode: Literal["auto", "none", "required"] = "auto"
    parallel: bool = True
    names: Sequence[str] | None = None


@dataclass(frozen=True)
class Chat:
    """A conversation to answer. If it `continues`, its last message is the start of the answer."""

    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    tool_choice: ToolChoice = ToolChoice()
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    thinking: bool | None = None  # None leaves it to the template
    effort: str | None = None  # of reasoning, for a template that has levels
    continues: bool = False
    add_generation_prompt: bool = True
    context: Sequence[int] = ()  # the tokens of earlier exchanges, which go before these messages
    plain_text: str | None = None  # for a model with no chat template to continue, in place of the messages

    @property
    def uses_tools(self) -> bool:
        return bool(self.tools) and self.tool_choice.mode != "none"

    @property
    def pictures(self) -> list[Source]:
        attachments = (part for each in self.messages for part in each.parts if isinstance(part, Attachment))
        return [each.picture for each in attachments if each.picture is not None]


@dataclass(frozen=True)
class RawText:
    """A text to continue as it is, with no template."""

    text: str
    add_special_tokens: bool = True


@dataclass(frozen=True)
class Infill:
    """A gap to fill, between two texts. Nothing in any of its texts is read as a control token."""

    prefix: str
    suffix: str
    files: Sequence[tuple[str, str]] = ()  # the names and texts of other files, for context
    min_indent: int = 0  # the answer ends where a new line has less
    add_special_tokens: bool = True


Prompt: TypeAlias = Chat | RawText | Infill | Sequence[int]


@dataclass(frozen=True)
class Query:
    """A request from any door. Its choices are numbered by prompt, and then by sample."""

    prompts: Sequence[Prompt]
    params: Sequence[SamplingParams]  # one for each prompt
    cache_salt: str | None = None
    streamed: bool = False  # if not, the pieces between a choice's first and last may be held back
    echo: bool = False  # each choice opens with its prompt
    max_sampled_tokens: int | None = None  # a limit on n times the prompts' tokens
    call: str | None = None  # queries that name the same share one turn in the engine's queue
    reports_progress: bool = False  # pieces with no tokens tell how much of the prompt has been read
    usual_sampling: bool = False  # if neither it nor the model says how to sample, it does as `chat` does
    lora: str | None = None  # the name of one of the model's adapters

    @property
    def pictures(self) -> list[Source]:
        return [each for prompt in self.prompts if isinstance(prompt, Chat) for each in prompt.pictures]

    @property
    def choices(self) -> int:
        return sum(params.n for params in self.params)

    @property
    def uses_tools(self) -> bool:
        return any(isinstance(prompt, Chat) and prompt.uses_tools for prompt in self.prompts)
