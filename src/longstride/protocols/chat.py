"""OpenAI's chat completions."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from longstride.errors import RequestError
from longstride.protocols import conversation, tools
from longstride.protocols.choices import ChoicesBody, ChoicesReply
from longstride.protocols.conversation import Content
from longstride.protocols.fields import Fields, Items, Json, Unsupported, by_type
from longstride.protocols.generation import TokenCount, TopLogprobs
from longstride.protocols.reply import Choice, token_logprobs
from longstride.protocols.tools import EarlierArguments, Function, Mode, Offer, Tools
from longstride.server.backend import (
    Arguments,
    CallBegun,
    Chat,
    Event,
    Finished,
    Query,
    ScoredToken,
    Started,
    Text,
    Thought,
)


class FunctionTool(Fields):
    type: Literal["function"] = "function"
    function: Function


class Name(Fields):
    name: str


class NamedTool(Fields):
    type: Literal["function"] = "function"
    function: Name


class Allowed(Fields):
    mode: Literal["auto", "required"]
    tools: Tools[NamedTool]


class AllowedTools(Fields):
    type: Literal["allowed_tools"]
    allowed_tools: Allowed


ToolChoice = Annotated[
    Mode | NamedTool | AllowedTools, by_type(NamedTool, AllowedTools, words=("auto", "none", "required"))
]


class Called(Name):
    arguments: EarlierArguments = ""


class Call(Fields):
    type: Literal["function"] = "function"
    id: str
    function: Called


class Prediction(Fields):
    type: Literal["content"]
    content: Content


class Message(Fields):
    unsupported: ClassVar[Unsupported] = {"function_call": (), "audio": ()}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: Items[Call] | None = None
    tool_call_id: str | None = None


class ChatFields(Fields):
    """Everything that shapes the prompt, which /tokenize also reads."""

    unsupported: ClassVar[Unsupported] = {"functions": ([],)}

    messages: Annotated[Items[Message], Field(min_length=1)]
    chat_template_kwargs: Json = Field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    reasoning_effort: str | None = None
    tools: Tools[FunctionTool] = Field(default_factory=list)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True

    def offer(self) -> Offer:
        given, choice = [tool.function.tool() for tool in self.tools], self.tool_choice
        if isinstance(choice, NamedTool):
            return tools.offer(given, "required", parallel=False, only=[choice.function.name])
        if isinstance(choice, AllowedTools):
            only = [tool.function.name for tool in choice.allowed_tools.tools]
            return tools.offer(given, choice.allowed_tools.mode, parallel=self.parallel_tool_calls, only=only)
        return tools.offer(given, choice, parallel=self.parallel_tool_calls)

    def chat(self, offer: Offer | None = None) -> Chat:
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
            (offer or self.offer()).shown,
            thinking=conversation.thinks(self.reasoning_effort),
            continues=self.continue_final_message,
            add_generation_prompt=self.add_generation_prompt,
        )


class ChatBody(ChatFields, ChoicesBody):
    unsupported: ClassVar[Unsupported] = {
        **ChatFields.unsupported,
        **ChoicesBody.unsupported,
        "function_call": ("none", "auto"),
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
    prediction: Prediction | None = None

    def query(self) -> Query:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        offer = self.offer()
        return self.make_query(
            [self.chat(offer)],
            tool_use=offer.use,
            prediction="".join(part.text for part in self.prediction.content) if self.prediction else None,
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

    def delta(self, event: Event) -> Json:
        delta: Json
        match event:
            case Text():
                return {"delta": {"content": event.text}, "logprobs": self._logprobs(event.logprobs)}
            case Thought():
                delta = {"reasoning_content": event.text}
            case Arguments():
                place = len(self.choices[event.index].calls) - 1
                delta = {"tool_calls": [{"index": place, "function": {"arguments": event.text}}]}
            case CallBegun():
                calls = self.choices[event.index].calls
                delta = {
                    "tool_calls": [{"index": len(calls) - 1, **tools.call(calls[-1].id, event.name, "")}]
                }
            case Finished():
                delta = {}
            case _:
                return {}
        return {"delta": delta, "logprobs": None}

    def content(self, choice: Choice) -> Json:
        message: Json = {"role": "assistant", "content": choice.text, "refusal": None}
        if reasoning := choice.reasoning:
            message["reasoning_content"] = reasoning
        if choice.calls:
            message["content"] = message["content"] or None
            message["tool_calls"] = [tools.call(call.id, call.name, call.text) for call in choice.calls]
        return {"message": message, "logprobs": self._logprobs(choice.logprobs)}

    def _logprobs(self, tokens: list[ScoredToken]) -> Json | None:
        return {"content": token_logprobs(tokens), "refusal": None} if self.has_logprobs else None
