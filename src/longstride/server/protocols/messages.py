"""Anthropic's Messages API."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from longstride.server.backend import Chat, Event, Query, Started, Text
from longstride.server.errors import ApiError
from longstride.server.protocols import conversation
from longstride.server.protocols.conversation import Content
from longstride.server.protocols.errors import anthropic_error
from longstride.server.protocols.fields import Body, Fields, Json, Several, Unsupported
from longstride.server.protocols.generation import GenerationBody, StopStrings, TokenCount
from longstride.server.protocols.reply import Reply


class Message(Fields):
    role: Literal["system", "user", "assistant"]
    content: Content


class Thinking(Fields):
    type: Literal["disabled"]


class ToolChoice(Fields):
    type: Literal["auto", "none"]


class OutputConfig(Fields):
    unsupported: ClassVar[Unsupported] = {"format": ()}


class CountTokensBody(Body):
    """Everything that shapes the prompt."""

    unsupported: ClassVar[Unsupported] = {
        "tools": ([],),
        "mcp_servers": ([],),
        "container": (),
        "output_format": (),
    }
    spelling: ClassVar = {"prompt": "messages", "template_kwargs": "chat_template_kwargs"}

    messages: Annotated[Several[Message], Field(min_length=1)]
    system: Content = Field(default_factory=list)
    thinking: Thinking | None = None
    tool_choice: ToolChoice | None = None
    output_config: OutputConfig | None = None
    chat_template_kwargs: Json = Field(default_factory=dict)

    def chat(self) -> Chat:
        has_system = any(part.text for part in self.system)
        messages = [conversation.message("system", self.system)] if has_system else []
        messages += [conversation.message(message.role, message.content) for message in self.messages]
        return conversation.chat(
            messages,
            self.chat_template_kwargs,
            thinking_off=self.thinking is not None,
            continues=self.messages[-1].role == "assistant",
        )


class MessagesBody(CountTokensBody, GenerationBody):
    unsupported: ClassVar[Unsupported] = {**CountTokensBody.unsupported, **GenerationBody.unsupported}

    max_tokens: TokenCount
    stop_sequences: StopStrings | None = None

    def query(self) -> Query:
        return self.make_query([self.chat()], max_tokens=self.max_tokens, stop=self.stop_sequences)

    def reply(self, model: str, started: Started) -> "MessagesReply":
        return MessagesReply(model, started, self.max_tokens)


class MessagesReply(Reply):
    id_prefix = "msg_"

    def __init__(self, model: str, started: Started, max_tokens: int) -> None:
        super().__init__(model, started)
        self._max_tokens = max_tokens

    def opening(self) -> list[Json]:
        # The cached share is not known until the prompt is admitted; message_delta corrects this.
        usage = {"input_tokens": self.started.prompt_tokens[0], "output_tokens": 0}
        message = self._message([]) | {"stop_reason": None, "stop_sequence": None, "usage": usage}
        return [
            {"type": "message_start", "message": message},
            {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        ]

    def chunks(self, event: Event) -> list[Json]:
        if not isinstance(event, Text):
            return []
        return [
            {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": event.text}}
        ]

    def closing(self) -> list[Json]:
        return [
            {"type": "content_block_stop", "index": 0},
            {"type": "message_delta", "delta": self._stop(), "usage": self._usage(), **self.extensions()},
            {"type": "message_stop", **self.extensions()},
        ]

    def failure(self, error: ApiError) -> list[Json]:
        return [anthropic_error(error)]

    def whole(self) -> Json:
        message = self._message([{"type": "text", "text": self.choices[0].text}])
        return {**message, **self._stop(), "usage": self._usage(), **self.extensions()}

    def _message(self, content: list[Json]) -> Json:
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": content,
        }

    def _stop(self) -> Json:
        end = self.choices[0].end
        if isinstance(end.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": end.stop_reason}
        cut_by = "max_tokens" if end.tokens == self._max_tokens else "model_context_window_exceeded"
        return {"stop_reason": cut_by if end.reason == "length" else "end_turn", "stop_sequence": None}

    def _usage(self) -> Json:
        """Here, input tokens do not include the cached ones."""
        usage = self.usage()
        return {
            "input_tokens": usage.prompt - usage.cached,
            "cache_read_input_tokens": usage.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.generated,
        }
