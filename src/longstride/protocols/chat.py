"""OpenAI's chat completions."""

from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, Field

from longstride.errors import FieldError, RequestError
from longstride.protocols.choices import ChoicesBody, ChoicesReply, StreamOptions
from longstride.protocols.fields import Body, Content, Fields, Items, Json, Unsupported, by_type
from longstride.protocols.generation import TokenCount, TopLogprobs
from longstride.protocols.reply import token_logprobs
from longstride.protocols.tools import Function, Mode, Tools, thinks
from longstride.sampling import TokenLogprob
from longstride.session.events import Completion, Piece, Started, Text, ToolCall
from longstride.session.query import Call, Chat, Message, Query, ToolChoice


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


Choice = Annotated[
    Mode | NamedTool | AllowedTools, by_type(NamedTool, AllowedTools, words=("auto", "none", "required"))
]


class Called(Name):
    arguments: str | Json = ""


class ChatCall(Fields):
    type: Literal["function"] = "function"
    id: str
    function: Called


class Prediction(Fields):
    type: Literal["content"]
    content: Content


def _as_prediction(value: object) -> object:
    return {"type": "content", "content": value} if isinstance(value, str) else value


class ChatMessage(Fields):
    unsupported: ClassVar[Unsupported] = {"function_call": (), "audio": ()}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    thinking: str | None = None
    tool_calls: Items[ChatCall] | None = None
    tool_call_id: str | None = None

    def message(self) -> Message:
        return Message(
            self.role,
            [part.text for part in self.content or ()],
            self.reasoning_content or self.thinking or self.reasoning or "",
            [Call(call.id, call.function.name, call.function.arguments) for call in self.tool_calls or ()],
            self.tool_call_id,
            self.name,
        )


class ChatFields(Body):
    """Everything that shapes the prompt, which /tokenize and the Python API also read."""

    unsupported: ClassVar[Unsupported] = {"functions": ([],)}
    spelling: ClassVar = {"prompt": "messages", "template_kwargs": "chat_template_kwargs"}

    messages: Annotated[Items[ChatMessage], Field(min_length=1)]
    chat_template_kwargs: Json = Field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    reasoning_effort: str | None = None
    tools: Tools[FunctionTool] = Field(default_factory=list)
    tool_choice: Choice = "auto"
    parallel_tool_calls: bool = True

    def chat(self) -> Chat:
        for index, message in enumerate(self.messages):
            if message.content is None and message.role != "assistant":
                raise FieldError("", f"messages[{index}].content", " is required.")
        return Chat(
            [message.message() for message in self.messages],
            [tool.function.tool() for tool in self.tools],
            self._tool_choice(),
            self.chat_template_kwargs,
            thinks(self.reasoning_effort),
            self.continue_final_message,
            self.add_generation_prompt,
        )

    def _tool_choice(self) -> ToolChoice:
        choice = self.tool_choice
        if isinstance(choice, NamedTool):
            return ToolChoice("required", False, [choice.function.name])
        if isinstance(choice, AllowedTools):
            names = [tool.function.name for tool in choice.allowed_tools.tools]
            return ToolChoice(choice.allowed_tools.mode, self.parallel_tool_calls, names)
        return ToolChoice(choice, self.parallel_tool_calls)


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

    max_completion_tokens: TokenCount | None = None
    max_tokens: TokenCount | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    prediction: Annotated[Prediction | None, BeforeValidator(_as_prediction)] = None

    def query(self) -> Query:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        return self.make_query(
            [self.chat()],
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
    last_delta: ClassVar[Json] = {"delta": {}, "logprobs": None}

    def __init__(self, model: str, started: Started, options: StreamOptions) -> None:
        super().__init__(model, started, options)
        self._calls: list[dict[str, int]] = [{} for _ in range(self.choices)]  # each call's place, by its id

    def opening(self) -> list[Json]:
        fields = {"delta": {"role": "assistant", "content": ""}, "logprobs": None}
        return [self.chunk(index, fields) for index in range(self.choices)]

    def deltas(self, piece: Piece) -> list[Json]:
        deltas: list[Json] = []
        for part in piece.parts:
            if isinstance(part, ToolCall):
                deltas += [{"tool_calls": [call]} for call in _call_deltas(self._calls[piece.index], part)]
            else:
                deltas.append({"content" if isinstance(part, Text) else "reasoning_content": part.text})
        fields = [
            {"delta": delta, "logprobs": None} for delta in deltas or [{"content": ""}] * bool(piece.logprobs)
        ]
        if piece.logprobs:
            fields[-1]["logprobs"] = _logprobs(piece.logprobs)
        return fields

    def content(self, result: Completion) -> Json:
        message = result.message | {"refusal": None}
        if result.tool_calls and not result.text:
            message["content"] = None
        return {"message": message, "logprobs": _logprobs(result.logprobs)}


def _call_deltas(places: dict[str, int], call: ToolCall) -> list[Json]:
    deltas = []
    if call.id not in places:
        places[call.id] = len(places)
        function = {"name": call.name, "arguments": ""}
        deltas.append({"index": places[call.id], "id": call.id, "type": "function", "function": function})
    return (
        [*deltas, {"index": places[call.id], "function": {"arguments": call.text}}] if call.text else deltas
    )


def _logprobs(tokens: list[TokenLogprob] | None) -> Json | None:
    return None if tokens is None else {"content": token_logprobs(tokens), "refusal": None}
