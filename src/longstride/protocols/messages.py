"""Anthropic's Messages API: its requests."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from longstride.errors import RequestError
from longstride.protocols import conversation, tools
from longstride.protocols.conversation import Content, TextPart
from longstride.protocols.fields import Body, Fields, Items, Json, Unsupported, by_type, string_as
from longstride.protocols.formats import Format, json_format
from longstride.protocols.generation import GenerationBody, StopStrings, TokenCount
from longstride.protocols.messages_reply import MessagesReply
from longstride.protocols.tools import Mode, Offer, ToolName, Tools
from longstride.server.backend import Chat, Query, Started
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

    def message(self) -> Json:
        """No template has a place for the flag, so the text says it."""
        text = "".join(part.text for part in self.content)
        content = f"Error: {text}" if self.is_error else text
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": content}


Block = Annotated[
    TextPart | ThinkingBlock | ToolUseBlock | ToolResultBlock,
    by_type(TextPart, ThinkingBlock, ToolUseBlock, ToolResultBlock),
]


class Message(Fields):
    role: Literal["system", "user", "assistant"]
    content: Annotated[Items[Block], string_as(lambda text: {"type": "text", "text": text})]

    def messages(self) -> list[Json]:
        """Each result is a message of its own, before whatever the user added to them."""
        blocks = self.content
        results = [block.message() for block in blocks if isinstance(block, ToolResultBlock)]
        if results and len(results) == len(blocks):
            return results
        own = conversation.message(
            self.role,
            (block for block in blocks if isinstance(block, TextPart)),
            reasoning_content="".join(b.thinking for b in blocks if isinstance(b, ThinkingBlock)),
            tool_calls=[tools.call(b.id, b.name, b.input) for b in blocks if isinstance(b, ToolUseBlock)],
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


class ToolChoice(Fields):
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

    messages: Annotated[Items[Message], Field(min_length=1)]
    system: Content = Field(default_factory=list)
    thinking: Thinking | None = None
    tools: Tools[CustomTool] = Field(default_factory=list)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    chat_template_kwargs: Json = Field(default_factory=dict)

    def offer(self) -> Offer:
        choice, only = self.tool_choice, None
        if choice.type == "tool":
            if choice.name is None:
                raise RequestError("tool_choice.name is required.", "tool_choice.name")
            only = [choice.name]
        return tools.offer(
            [Tool(tool.name, tool.description, tool.input_schema) for tool in self.tools],
            _MODES[choice.type],
            parallel=not (choice.disable_parallel_tool_use or only),
            only=only,
        )

    def chat(self, offer: Offer | None = None) -> Chat:
        has_system = any(part.text for part in self.system)
        messages = [conversation.message("system", self.system)] if has_system else []
        messages += [part for message in self.messages for part in message.messages()]
        return conversation.chat(
            conversation.join_runs(messages, ("user", "assistant")),  # as Anthropic does
            self.chat_template_kwargs,
            (offer or self.offer()).shown,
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
        offer = self.offer()
        return self.make_query(
            [self.chat(offer)],
            tool_use=offer.use,
            max_tokens=self.max_tokens,
            stop=self.stop_sequences,
            reasoning_budget=self.thinking.budget_tokens if self.thinking else None,
        )

    def reply(self, model: str, started: Started) -> MessagesReply:
        return MessagesReply(model, started, self.max_tokens)
