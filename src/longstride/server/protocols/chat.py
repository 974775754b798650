"""OpenAI's chat completions."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from longstride.errors import RequestError
from longstride.server.backend import Chat, Query, ScoredToken, Started, Text
from longstride.server.protocols import conversation
from longstride.server.protocols.choices import ChoicesBody, ChoicesReply
from longstride.server.protocols.conversation import Content
from longstride.server.protocols.fields import Fields, Json, Several, Unsupported
from longstride.server.protocols.generation import TokenCount, TopLogprobs
from longstride.server.protocols.reply import Choice, token_logprobs


class Message(Fields):
    unsupported: ClassVar[Unsupported] = {"tool_calls": ([],), "function_call": (), "audio": ()}

    role: Literal["system", "developer", "user", "assistant"]
    content: Content | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


class ChatFields(Fields):
    """Everything that shapes the prompt, which /tokenize also reads."""

    unsupported: ClassVar[Unsupported] = {"tools": ([],), "functions": ([],)}

    messages: Annotated[Several[Message], Field(min_length=1)]
    chat_template_kwargs: Json = Field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    reasoning_effort: str | None = None

    def chat(self) -> Chat:
        for index, message in enumerate(self.messages):
            if message.content is None and message.role != "assistant":
                raise RequestError(f"messages[{index}].content is required.", f"messages[{index}].content")
        return conversation.chat(
            (
                conversation.message(
                    message.role,
                    message.content or (),
                    **message.model_dump(exclude={"role", "content"}, exclude_none=True),
                )
                for message in self.messages
            ),
            self.chat_template_kwargs,
            thinking_off=self.reasoning_effort == "none",
            continues=self.continue_final_message,
            add_generation_prompt=self.add_generation_prompt,
        )


class ChatBody(ChatFields, ChoicesBody):
    unsupported: ClassVar[Unsupported] = {
        **ChatFields.unsupported,
        **ChoicesBody.unsupported,
        "tool_choice": ("none", "auto"),
        "function_call": ("none", "auto"),
        "response_format": ({"type": "text"},),
        "modalities": (["text"],),
        "audio": (),
        "web_search_options": (),
        "moderation": (),
        "echo": (False,),
    }
    spelling: ClassVar = {"prompt": "messages", "template_kwargs": "chat_template_kwargs"}

    max_completion_tokens: TokenCount | None = None
    max_tokens: TokenCount | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0

    def query(self) -> Query:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        return self.make_query(
            [self.chat()],
            max_tokens=self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens,
            n=self.n,
            stop=self.stop,
            logprobs=self.top_logprobs if self.logprobs else None,
        )

    def reply(self, model: str, started: Started) -> "ChatReply":
        return ChatReply(model, started, self.stream_options)


class ChatReply(ChoicesReply):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def opening(self) -> list[Json]:
        fields = {"delta": {"role": "assistant", "content": ""}, "logprobs": None}
        return [self.chunk(index, fields) for index in range(len(self.choices))]

    def delta(self, event: Text | None) -> Json:
        if event is None:
            return {"delta": {}, "logprobs": None}
        return {"delta": {"content": event.text}, "logprobs": self._logprobs(event.logprobs)}

    def content(self, choice: Choice) -> Json:
        message = {"role": "assistant", "content": choice.text, "refusal": None}
        return {"message": message, "logprobs": self._logprobs(choice.logprobs)}

    def _logprobs(self, tokens: list[ScoredToken]) -> Json | None:
        return {"content": token_logprobs(tokens), "refusal": None} if self.has_logprobs else None
