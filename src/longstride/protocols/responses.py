"""OpenAI's Responses API, without its stored state: its requests."""

from collections.abc import Iterable
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from longstride.protocols import conversation, tools
from longstride.protocols.fields import Fields, Items, Json, Unsupported, by_type, string_as
from longstride.protocols.formats import Format, json_format
from longstride.protocols.generation import GenerationBody, TokenCount, TopLogprobs
from longstride.protocols.responses_reply import ResponsesReply
from longstride.protocols.tools import EarlierArguments, Function, Mode, Offer, Tools
from longstride.server.backend import Query, Started


class Part(Fields):
    type: Literal["input_text", "output_text"]
    text: str


Content = Annotated[Items[Part], string_as(lambda text: {"type": "input_text", "text": text})]


class Message(Fields):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class ReasoningPart(Fields):
    text: str


class ReasoningItem(Fields):
    type: Literal["reasoning"]
    content: Items[ReasoningPart] = Field(default_factory=list)
    summary: Items[ReasoningPart] = Field(default_factory=list)


class Call(Fields):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: EarlierArguments


class CallOutput(Fields):
    type: Literal["function_call_output"]
    call_id: str
    output: Content


Item = Annotated[
    Message | ReasoningItem | Call | CallOutput, by_type(Message, ReasoningItem, Call, CallOutput)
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


ToolChoice = Annotated[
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
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True

    def formats(self) -> list[Format]:
        given = self.text.format
        schema = given.definition if isinstance(given, SchemaFormat) else None
        return super().formats() + json_format("text.format", given.type, schema)

    def query(self) -> Query:
        offer = self._offer()
        system = [Message.model_validate({"role": "system", "content": self.instructions or ""})]
        chat = conversation.chat(
            _messages([*system, *self.input] if self.instructions else self.input),
            self.chat_template_kwargs,
            offer.shown,
            thinking=conversation.thinks(self.reasoning.effort),
        )
        has_logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        return self.make_query(
            [chat],
            tool_use=offer.use,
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

    def _offer(self) -> Offer:
        given, choice, parallel = [t.tool() for t in self.tools], self.tool_choice, self.parallel_tool_calls
        if isinstance(choice, NamedTool):
            return tools.offer(given, "required", parallel=False, only=[choice.name])
        if isinstance(choice, AllowedTools):
            return tools.offer(given, choice.mode, parallel=parallel, only=[t.name for t in choice.tools])
        return tools.offer(given, choice, parallel=parallel)


def _messages(items: Iterable[Message | ReasoningItem | Call | CallOutput]) -> list[Json]:
    """The reasoning, text and calls of one answer are separate items here, and one message to a template."""
    return conversation.join_runs(map(_message, items), ("assistant",))


def _message(item: Message | ReasoningItem | Call | CallOutput) -> Json:
    match item:
        case Message():
            return conversation.message(item.role, item.content)
        case ReasoningItem():
            text = "".join(part.text for part in item.content or item.summary)
            return conversation.message("assistant", (), reasoning_content=text)
        case Call():
            call = tools.call(item.call_id, item.name, item.arguments)
            return conversation.message("assistant", (), tool_calls=[call])
        case CallOutput():
            return conversation.message("tool", item.output, tool_call_id=item.call_id)
