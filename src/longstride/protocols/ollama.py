"""Ollama's /api/chat and /api/generate: their requests. `spellings` reads their `options` and `format`."""

import time
from abc import abstractmethod
from dataclasses import replace
from typing import Annotated, ClassVar, Self

from pydantic import BeforeValidator, Field, PrivateAttr, model_validator

from longstride.durations import parse_duration
from longstride.errors import FieldError
from longstride.protocols.chat import ChatFields, ChatMessage
from longstride.protocols.content import listed_pictures
from longstride.protocols.conversation import ConversationBody
from longstride.protocols.fields import Body, Items, Json
from longstride.protocols.generation import GenerationBody, TopLogprobs
from longstride.protocols.ollama_reply import ChatReply, GenerateReply, heading
from longstride.session.events import Started
from longstride.session.query import Chat, Infill, Message, Prompt, Query, RawText, ToolChoice

# Apps send these with every request. Ollama has dropped the first two, and our penalties have no window.
_IGNORED_OPTIONS = ("mirostat", "tfs_z", "repeat_last_n")
_NO_PENALTIES = {"repeat_penalty": 1, "frequency_penalty": 0, "presence_penalty": 0}


class OllamaBody(Body):
    """What all of Ollama's requests have. Options that size or place a model are the server's to set."""

    model: str = ""
    keep_alive: Annotated[float, BeforeValidator(parse_duration)] | None = None  # in seconds
    options: Json = Field(default_factory=dict)

    _received: float = PrivateAttr(default_factory=time.perf_counter)

    @classmethod
    def read(cls, given: Json) -> Self:
        if isinstance(options := given.get("options"), dict):
            kept = {name: value for name, value in options.items() if name not in _IGNORED_OPTIONS}
            given = given | {"options": kept | _NO_PENALTIES if options.get("repeat_last_n") == 0 else kept}
        elif options == []:  # as PHP and Lua write an empty object
            given = given | {"options": None}
        return super().read(given)


class OllamaGeneration(OllamaBody, ConversationBody, GenerationBody):
    stream: bool = True
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0

    @property
    @abstractmethod
    def is_empty(self) -> bool:
        """Whether it has nothing to answer. That asks for its model to be loaded, or unloaded."""

    def empty_reply(self, model: str) -> Json:
        return heading(model) | {"done": True, "done_reason": "unload" if self.keep_alive == 0 else "load"}

    def query_for(self, prompt: Prompt) -> Query:
        return self.make_query([prompt], logprobs=self.top_logprobs if self.logprobs else None)


class OllamaMessage(ChatMessage):
    tool_name: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _as_ollama_reads_it(cls, data: object) -> object:
        """Its clients leave out content that is empty, and a role may have capitals."""
        match data:
            case {"role": str(role), **rest}:
                return {**rest, "role": role.lower()} | (
                    {"content": ""} if rest.get("content") is None else {}
                )
        return data

    def message(self, field: str) -> Message:
        return replace(super().message(field), name=self.tool_name or self.name)


class OllamaChatBody(OllamaGeneration, ChatFields):
    messages: Items[OllamaMessage] = Field(default_factory=list)  # type: ignore[assignment]

    @property
    def is_empty(self) -> bool:
        return not self.messages

    def empty_reply(self, model: str) -> Json:
        return super().empty_reply(model) | {"message": {"role": "assistant", "content": ""}}

    def chat(self) -> Chat:
        chat, last = super().chat(), self.messages[-1]
        continues = last.role == "assistant" and not last.tool_calls
        return replace(chat, messages=_paired_by_name(chat), continues=chat.continues or continues)

    def query(self) -> Query:
        return self.query_for(self.chat())

    def reply(self, model: str, started: Started) -> ChatReply:
        return ChatReply(model, started, self._received)


class OllamaGenerateBody(OllamaGeneration):
    spelling: ClassVar = {"messages": "prompt", "template_kwargs": "chat_template_kwargs"}

    prompt: str = ""
    suffix: str = ""
    raw: bool = False
    images: Items[object] = Field(default_factory=list)
    context: Items[int] = Field(default_factory=list)

    @property
    def is_empty(self) -> bool:
        return not (self.prompt or self.suffix or self.images)

    def empty_reply(self, model: str) -> Json:
        return super().empty_reply(model) | {"response": ""}

    def chat(self) -> Chat:
        images = listed_pictures(self.images, "images")
        chat = self.make_chat([Message("user", [*images, self.prompt])], [], ToolChoice())
        return replace(chat, context=self.context, plain_text=None if images else self.prompt)

    def query(self) -> Query:
        if self.raw:
            self._refuse_beside("raw", "instructions", "context", "images", "suffix")
            return self.query_for(RawText(self.prompt))
        if self.suffix:  # as in Ollama, this prompt has no place for `system`
            self._refuse_beside("suffix", "context", "images")
            return self.query_for(Infill(self.prompt, self.suffix))
        return self.query_for(self.chat())

    def reply(self, model: str, started: Started) -> GenerateReply:
        return GenerateReply(model, started, self._received, gives_context=not self.raw)

    def _refuse_beside(self, given: str, *fields: str) -> None:
        for field in fields:
            if getattr(self, field):
                raise FieldError("", self.given_name(field), f" cannot be used with {given}.")


def _paired_by_name(chat: Chat) -> list[Message]:
    """Gives a result the id of the first unanswered call of its tool, since Ollama's have only the name."""
    messages: list[Message] = []
    unanswered: dict[str | None, list[str]] = {}
    for index, message in enumerate(chat.messages):
        if message.role == "assistant":
            calls = [replace(c, id=c.id or f"call_{index}_{place}") for place, c in enumerate(message.calls)]
            message, unanswered = replace(message, calls=calls), {}
            for call in reversed(calls):
                unanswered.setdefault(call.name, []).append(call.id)
        elif message.role == "tool" and not message.call_id and unanswered.get(message.name):
            message = replace(message, call_id=unanswered[message.name].pop())
        messages.append(message)
    return messages
