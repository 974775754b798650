"""Anthropic's Messages API: its requests."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from longstride.errors import FieldError
from longstride.protocols.fields import (
    Body,
    Content,
    Fields,
    Items,
    Json,
    TextPart,
    Unsupported,
    by_type,
    string_as,
)
from longstride.protocols.formats import Format, json_format
from longstride.protocols.generation import GenerationBody, StopStrings, TokenCount
from longstride.protocols.messages_reply import MessagesReply
from longstride.protocols.tools import Mode, ToolName, Tools
from longstride.session.events import Started
from longstride.session.query import Call, Chat, Message, Query, ToolChoice
from longstride.text.tools import Tool

_MODES: dict[str, Mode] = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}


class ThinkingBlock(Fields):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUseBlock(Fields):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class ToolResultBlock(Fields):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Content = Field(default_factory=list)
    is_error: bool = False

    def message(self) -> Message:
        """The result as a tool's message. No template has a place for the flag, so the text says it."""
        texts = ["Error: "] * self.is_error + [part.text for part in self.content]
        return Message("tool", texts, call_id=self.tool_use_id)


Block = Annotated[
    TextPart | ThinkingBlock | ToolUseBlock | ToolResultBlock,
    by_type(TextPart, ThinkingBlock, ToolUseBlock, ToolResultBlock),
]


class Turn(Fields):
    role: Literal["system", "user", "assistant"]
    content: Annotated[Items[Block], string_as(lambda text: {"type": "text", "text": text})]

    def messages(self) -> list[Message]:
        """Each result is a message of its own, before whatever the user added to them."""
        blocks = self.content
        results = [block.message() for block in blocks if isinstance(block, ToolResultBlock)]
        if results and len(results) == len(blocks):
            return results
        own = Message(
            self.role,
            [block.text for block in blocks if isinstance(block, TextPart)],
            "".join(block.thinking for block in blocks if isinstance(block, ThinkingBlock)),
            [Call(block.id, block.name, block.input) for block in blocks if isinstance(block, ToolUseBlock)],
        )
        return [*results, own]


class Thinking(Fields):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: TokenCount | None = None


class CustomTool(Fields):
    type: Literal["custom"] = "custom"
    name: ToolName
    description: str | None = None
    input_schema: Json | None = None
    strict: bool = False


class Choice(Fields):
    type: Literal["auto", "none", "any", "tool"]
    name: str | None = None
    disable_parallel_tool_use: bool = False


class OutputFormat(Fields):
    type: Literal["json_schema"]
    definition: Json = Field(alias="schema")


class OutputConfig(Fields):
    format: OutputFormat | None = None


class CountTokensBody(Body):
    """Everything that shapes the prompt."""

    unsupported: ClassVar[Unsupported] = {"mcp_servers": ([],), "container": ()}
    spelling: ClassVar = {"prompt": "messages", "template_kwargs": "chat_template_kwargs"}

    messages: Annotated[Items[Turn], Field(min_length=1)]
    system: Content = Field(default_factory=list)
    thinking: Thinking | None = None
    tools: Tools[CustomTool] = Field(default_factory=list)
    tool_choice: Choice = Choice(type="auto")
    chat_template_kwargs: Json = Field(default_factory=dict)

    def chat(self) -> Chat:
        choice, system = self.tool_choice, [part.text for part in self.system]
        if choice.type == "tool" and choice.name is None:
            raise FieldError("", "tool_choice.name", " is required.")
        names = [choice.name] if choice.type == "tool" and choice.name is not None else None
        messages = [Message("system", system)] if any(system) else []
        return Chat(
            messages + [message for turn in self.messages for message in turn.messages()],
            [Tool(tool.name, tool.description, tool.input_schema, strict=tool.strict) for tool in self.tools],
            ToolChoice(_MODES[choice.type], not (choice.disable_parallel_tool_use or names), names),
            self.chat_template_kwargs,
            thinking=None if self.thinking is None else self.thinking.type != "disabled",
            continues=self.messages[-1].role == "assistant",
        )


class MessagesBody(CountTokensBody, GenerationBody):
    unsupported: ClassVar[Unsupported] = {**CountTokensBody.unsupported, **GenerationBody.unsupported}

    max_tokens: TokenCount
    stop_sequences: StopStrings | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # the older spelling

    def formats(self) -> list[Format]:
        formats = super().formats()
        spellings = {"output_config.format": self.output_config.format, "output_format": self.output_format}
        for field, given in spellings.items():
            formats += json_format(field, given.type, given.definition) if given else []
        return formats

    def query(self) -> Query:
        return self.make_query(
            [self.chat()],
            max_tokens=self.max_tokens,
            stop=self.stop_sequences,
            reasoning_budget=self.thinking.budget_tokens if self.thinking else None,
        )

    def reply(self, model: str, started: Started) -> MessagesReply:
        return MessagesReply(model, started)
