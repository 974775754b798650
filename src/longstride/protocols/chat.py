"""OpenAI's chat completions: its requests."""

from dataclasses import replace
from typing import Annotated, Literal

from pydantic import AliasChoices, Field, model_validator

from longstride.errors import RequestError
from longstride.protocols.chat_reply import ChatReply
from longstride.protocols.choices import ChoicesBody
from longstride.protocols.content import CallId, Content, as_result, check_content, listed_pictures, parts_of
from longstride.protocols.conversation import ConversationBody
from longstride.protocols.fields import Fields, Items, by_type
from longstride.protocols.generation import TopLogprobs
from longstride.protocols.tools import Custom, Function, HostedTool, Mode, Tools, without_hosted
from longstride.session.events import Started
from longstride.session.query import Call, Chat, Message, Query, ToolChoice


class FunctionTool(Fields):
    type: Literal["function"] = "function"
    inner: Function = Field(alias="function")


class CustomTool(Fields):
    type: Literal["custom"]
    inner: Custom = Field(alias="custom")


class Name(Fields):
    name: str


class NamedFunction(Fields):
    type: Literal["function"] = "function"
    inner: Name = Field(alias="function")


class NamedCustom(Fields):
    type: Literal["custom"]
    inner: Name = Field(alias="custom")


class Allowed(Fields):
    mode: Literal["auto", "required"]
    tools: Tools[Annotated[NamedFunction | NamedCustom, by_type(NamedFunction, NamedCustom)]]


class AllowedTools(Fields):
    type: Literal["allowed_tools"]
    allowed_tools: Allowed


Choice = Annotated[
    Mode | NamedFunction | NamedCustom | AllowedTools,
    by_type(NamedFunction, NamedCustom, AllowedTools, words=("auto", "none", "required")),
]


class Called(Fields):
    name: str = ""
    arguments: object = Field(default="", validation_alias=AliasChoices("arguments", "args"))
    input: object = None  # of a custom tool


class ChatCall(Called):
    """Some clients put a call's name and arguments beside its id, and not in an object of their own."""

    id: CallId = ""
    function: Called | None = None
    custom: Called | None = None

    def call(self) -> Call:
        called = self.function or self.custom or self
        return Call(
            self.id, called.name, called.arguments if called.input is None else {"input": called.input}
        )


class ChatMessage(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Content | None = None
    images: Items[object] = Field(default_factory=list)  # Ollama's
    refusal: str = ""
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    thinking: str | None = None
    tool_calls: Items[ChatCall] = Field(default_factory=list)
    function_call: Called | None = None  # the older form of a call, as the role `function` is of a result
    tool_call_id: CallId | None = None

    @model_validator(mode="before")
    @classmethod
    def _with_any_result(cls, data: object) -> object:
        match data:
            case {"role": "tool" | "function", "content": content, **rest} if content is not None:
                return {**rest, "role": "tool", "content": as_result(content)}
        return data

    def message(self, field: str) -> Message:
        check_content(self.content, self.role, field)
        calls = [*self.tool_calls, *([ChatCall(function=self.function_call)] if self.function_call else [])]
        parts = listed_pictures(self.images, f"{field}.images") + parts_of(
            self.content or (), f"{field}.content"
        )
        return Message(
            "tool" if self.role == "function" else self.role,
            [*parts, self.refusal] if self.refusal else parts,
            self.reasoning_content or self.thinking or self.reasoning or "",
            [call.call() for call in calls],
            self.tool_call_id,
            self.name,
        )


class ChatFields(ConversationBody):
    """Everything that shapes the prompt, which /tokenize and the Python API also read."""

    messages: Annotated[Items[ChatMessage], Field(min_length=1)]
    tools: Tools[
        Annotated[FunctionTool | CustomTool | HostedTool, by_type(FunctionTool, CustomTool, other=HostedTool)]
    ] = Field(default_factory=list)
    tool_choice: Choice = "auto"

    def chat(self) -> Chat:
        messages = [message.message(f"messages[{index}]") for index, message in enumerate(self.messages)]
        tools: list[FunctionTool | CustomTool] = without_hosted(self.tools)
        return self.make_chat(messages, [tool.inner.tool() for tool in tools], self._tool_choice())

    def _tool_choice(self) -> ToolChoice:
        choice = self.tool_choice
        if isinstance(choice, AllowedTools):
            allowed = choice.allowed_tools
            return ToolChoice(allowed.mode, names=[tool.inner.name for tool in allowed.tools])
        return (
            ToolChoice(choice)
            if isinstance(choice, str)
            else ToolChoice("required", False, [choice.inner.name])
        )


class ChatBody(ChatFields, ChoicesBody):
    logprobs: bool | None = None
    top_logprobs: TopLogprobs = 0
    return_progress: bool = False  # llama.cpp's
    return_speculation: bool = False
    usual_sampling: bool = False

    def query(self) -> Query:
        if self.top_logprobs and self.logprobs is False:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        if self.return_speculation and not self.stream:
            raise RequestError("return_speculation needs stream to be true.", "return_speculation")
        logprobs = self.top_logprobs if self.logprobs or self.top_logprobs else None
        query = self.make_query([self.chat()], n=self.n, logprobs=logprobs)
        return replace(
            query, reports_progress=self.return_progress and self.stream, usual_sampling=self.usual_sampling
        )

    def reply(self, model: str, started: Started) -> ChatReply:
        custom = {tool.inner.name for tool in self.tools if isinstance(tool, CustomTool)}
        return ChatReply(model, started, self.stream_options, custom, self.return_speculation)
