"""The fields that shape a prompt on every route that takes a conversation."""

from abc import abstractmethod
from typing import ClassVar, Literal

from pydantic import Field

from longstride.protocols.content import Content, parts_of
from longstride.protocols.fields import Body, Fields, Json
from longstride.session.query import Chat, Message, ToolChoice
from longstride.text.tools import Tool


class Thinking(Fields):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]


class ConversationBody(Body):
    spelling: ClassVar = {"prompt": "messages", "template_kwargs": "chat_template_kwargs"}

    instructions: Content = Field(default_factory=list)
    chat_template_kwargs: Json = Field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    thinking: Thinking | None = None
    think: bool | str | None = None  # Ollama's: a switch or an effort

    @abstractmethod
    def chat(self) -> Chat: ...

    def make_chat(
        self, messages: list[Message], tools: list[Tool], choice: ToolChoice, *, continues: bool = False
    ) -> Chat:
        effort = self.think if isinstance(self.think, str) else self.reasoning_effort
        switches = (
            self.thinking and self.thinking.type != "disabled",
            self.think,
            effort and effort != "none",
        )
        system = parts_of(self.instructions, self.given_name("instructions"))
        return Chat(
            [Message("system", system), *messages] if any(system) else messages,
            tools,
            ToolChoice(choice.mode, choice.parallel and self.parallel_tool_calls, choice.names),
            self.chat_template_kwargs,
            thinking=next((switch for switch in switches if isinstance(switch, bool)), None),
            effort=effort,
            continues=continues or self.continue_final_message,
            add_generation_prompt=self.add_generation_prompt,
        )
