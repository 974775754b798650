"""Anthropic's Messages API: its requests."""

from typing import Annotated, Literal

from pydantic import Field

from longstride.errors import FieldError
from longstride.protocols.content import Block, CallId, Result, check_content, parts_of
from longstride.protocols.conversation import ConversationBody
from longstride.protocols.fields import Fields, Items, by_type, string_as
from longstride.protocols.generation import GenerationBody, TokenCount
from longstride.protocols.messages_reply import MessagesReply
from longstride.protocols.tools import HostedTool, Mode, Parameters, ToolName, Tools, without_hosted
from longstride.session.events import Started
from longstride.session.query import Call, Chat, Message, Query, ToolChoice
from longstride.text.tools import Tool

_MODES: dict[str, Mode] = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}


class ThinkingBlock(Fields):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUseBlock(Fields):
    type: Literal["tool_use"]
    id: CallId = ""
    name: str = ""
    input: object = ""


class ToolResultBlock(Fields):
    type: Literal["tool_result"]
    tool_use_id: CallId | None = None
    content: Result = Field(default_factory=list)
    is_error: bool = False

    def message(self, field: str) -> Message:
        """The result as a tool's message. No template has a place for the flag, so the text says it."""
        parts = parts_of(self.content, f"{field}.content")
        return Message("tool", ["Error: ", *parts] if self.is_error else parts, call_id=self.tool_use_id)


AnyBlock = Annotated[
    Block | ThinkingBlock | ToolUseBlock | ToolResultBlock,
    by_type(Block, ThinkingBlock, ToolUseBlock, ToolResultBlock, other=Block),
]


class Turn(Fields):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[Items[AnyBlock], string_as(lambda text: {"type": "text", "text": text})] | None = None

    def messages(self, field: str) -> list[Message]:
        """Each result is a message of its own, before whatever the user added to them."""
        check_content(self.content, self.role, field)
        blocks = {f"{field}.content[{index}]": block for index, block in enumerate(self.content or ())}
        results = [block.message(at) for at, block in blocks.items() if isinstance(block, ToolResultBlock)]
        if results and len(results) == len(blocks):
            return results
        own = Message(
            self.role,
            [block.part(at) for at, block in blocks.items() if isinstance(block, Block)],
            "".join(block.thinking for block in blocks.values() if isinstance(block, ThinkingBlock)),
            [Call(b.id, b.name, b.input) for b in blocks.values() if isinstance(b, ToolUseBlock)],
        )
        return [*results, own]


class ClientTool(Fields):
    type: Literal["custom", "function"] = "custom"
    name: ToolName
    description: str | None = None
    input_schema: Parameters = None
    strict: bool = False


class Choice(Fields):
    type: Literal["auto", "none", "any", "tool"]
    name: str | None = None
    disable_parallel_tool_use: bool = False


class CountTokensBody(ConversationBody):
    """Everything that shapes the prompt."""

    messages: Annotated[Items[Turn], Field(min_length=1)]
    tools: Tools[Annotated[ClientTool | HostedTool, by_type(ClientTool, other=HostedTool)]] = Field(
        default_factory=list
    )
    tool_choice: Choice = Choice(type="auto")

    def chat(self) -> Chat:
        choice = self.tool_choice
        if choice.type == "tool" and choice.name is None:
            raise FieldError("", "tool_choice.name", " is required.")
        names = [choice.name] if choice.type == "tool" and choice.name is not None else None
        tools: list[ClientTool] = without_hosted(self.tools)
        return self.make_chat(
            [
                each
                for index, turn in enumerate(self.messages)
                for each in turn.messages(f"messages[{index}]")
            ],
            [Tool(tool.name, tool.description, tool.input_schema, strict=tool.strict) for tool in tools],
            ToolChoice(_MODES[choice.type], not (choice.disable_parallel_tool_use or names), names),
            continues=self.messages[-1].role == "assistant",
        )


class MessagesBody(CountTokensBody, GenerationBody):
    max_tokens: TokenCount

    def query(self) -> Query:
        return self.make_query([self.chat()])

    def reply(self, model: str, started: Started) -> MessagesReply:
        return MessagesReply(model, started)
