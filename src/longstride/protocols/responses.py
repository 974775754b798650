"""OpenAI's Responses API, without its stored state: its requests."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from longstride.protocols.fields import Fields, Items, Json, Unsupported, by_type, string_as
from longstride.protocols.formats import Format, json_format
from longstride.protocols.generation import GenerationBody, TokenCount, TopLogprobs
from longstride.protocols.responses_reply import ResponsesReply
from longstride.protocols.tools import Function, Mode, Tools, thinks
from longstride.session.events import Started
from longstride.session.query import Call, Chat, Message, Query, ToolChoice


class Part(Fields):
    type: Literal["input_text", "output_text"]
    text: str


Content = Annotated[Items[Part], string_as(lambda text: {"type": "input_text", "text": text})]


class MessageItem(Fields):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content

    def message(self) -> Message:
        return Message(self.role, [part.text for part in self.content])


class ReasoningPart(Fields):
    text: str


class ReasoningItem(Fields):
    type: Literal["reasoning"]
    content: Items[ReasoningPart] = Field(default_factory=list)
    summary: Items[ReasoningPart] = Field(default_factory=list)

    def message(self) -> Message:
        return Message("assistant", reasoning="".join(part.text for part in self.content or self.summary))


class CallItem(Fields):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str

    def message(self) -> Message:
        return Message("assistant", calls=[Call(self.call_id, self.name, self.arguments)])


class CallOutput(Fields):
    type: Literal["function_call_output"]
    call_id: str
    output: Content

    def message(self) -> Message:
        return Message("tool", [part.text for part in self.output], call_id=self.call_id)


# One answer's reasoning, text and calls are separate items here. The session joins them again.
Item = Annotated[
    MessageItem | ReasoningItem | CallItem | CallOutput,
    by_type(MessageItem, ReasoningItem, CallItem, CallOutput),
]


class FunctionType(Fields):
    type: Literal["function"]


class FunctionTool(Function, FunctionType):
    """The type is checked first, so that a hosted tool is refused for what it is."""


class NamedTool(FunctionType):
    name: str


class AllowedTools(Fields):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Tools[NamedTool]


Choice = Annotated[
    Mode | NamedTool | AllowedTools, by_type(NamedTool, AllowedTools, words=("auto", "none", "required"))
]


class PlainFormat(Fields):
    type: Literal["text", "json_object"]


class SchemaFormat(Fields):
    type: Literal["json_schema"]
    name: str = "response"
    definition: Json = Field(alias="schema")
    strict: bool | None = None


class TextOptions(Fields):
    format: Annotated[PlainFormat | SchemaFormat, by_type(PlainFormat, SchemaFormat)] = PlainFormat(
        type="text"
    )


class Reasoning(Fields):
    effort: str | None = None


class ResponsesBody(GenerationBody):
    unsupported: ClassVar[Unsupported] = {
        **GenerationBody.unsupported,
        "previous_response_id": (),
        "conversation": (),
        "prompt": (),
        "store": (False,),
        "background": (False,),
        "moderation": (),
    }
    spelling: ClassVar = {"prompt": "input", "messages": "input", "template_kwargs": "chat_template_kwargs"}

    input: Annotated[
        Items[Item], Field(min_length=1), string_as(lambda text: {"role": "user", "content": text})
    ]
    instructions: str | None = None
    max_output_tokens: TokenCount | None = None
    include: Items[str] = Field(default_factory=list)
    top_logprobs: TopLogprobs = 0
    text: TextOptions = TextOptions()
    reasoning: Reasoning = Reasoning()
    metadata: Annotated[dict[str, str], Field(fail_fast=True)] = Field(default_factory=dict)
    chat_template_kwargs: Json = Field(default_factory=dict)
    tools: Tools[FunctionTool] = Field(default_factory=list)
    tool_choice: Choice = "auto"
    parallel_tool_calls: bool = True

    def formats(self) -> list[Format]:
        given = self.text.format
        schema = given.definition if isinstance(given, SchemaFormat) else None
        return super().formats() + json_format("text.format", given.type, schema)

    def query(self) -> Query:
        system = [Message("system", [self.instructions])] if self.instructions else []
        chat = Chat(
            system + [item.message() for item in self.input],
            [tool.tool() for tool in self.tools],
            self._tool_choice(),
            self.chat_template_kwargs,
            thinks(self.reasoning.effort),
        )
        has_logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        return self.make_query(
            [chat],
            max_tokens=self.max_output_tokens,
            logprobs=self.top_logprobs if has_logprobs else None,
        )

    def reply(self, model: str, started: Started) -> ResponsesReply:
        choice = self.tool_choice
        echoed = {
            "instructions": self.instructions,
            "max_output_tokens": self.max_output_tokens,
            "metadata": self.metadata,
            "text": {"format": self.text.format.model_dump(by_alias=True)},
            "tools": [tool.model_dump() for tool in self.tools],
            "tool_choice": choice if isinstance(choice, str) else choice.model_dump(),
            "parallel_tool_calls": self.parallel_tool_calls,
        }
        return ResponsesReply(model, started, echoed)

    def _tool_choice(self) -> ToolChoice:
        choice = self.tool_choice
        if isinstance(choice, NamedTool):
            return ToolChoice("required", False, [choice.name])
        if isinstance(choice, AllowedTools):
            return ToolChoice(choice.mode, self.parallel_tool_calls, [tool.name for tool in choice.tools])
        return ToolChoice(choice, self.parallel_tool_calls)
