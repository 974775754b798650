"""/tokenize and /detokenize, as vLLM has them."""

from typing import ClassVar

from pydantic import Field

from longstride.errors import RequestError
from longstride.protocols.chat import ChatFields, ChatMessage
from longstride.protocols.fields import Body, Items
from longstride.session.query import Prompt, RawText


class TokenizeBody(ChatFields):
    spelling: ClassVar = {"template_kwargs": "chat_template_kwargs"}

    messages: Items[ChatMessage] = Field(default_factory=list)
    prompt: str | None = None
    add_special_tokens: bool = True

    def subject(self) -> Prompt:
        if (self.prompt is None) == (not self.messages):
            raise RequestError("Give either prompt or messages.", "prompt")
        return self.chat() if self.prompt is None else RawText(self.prompt, self.add_special_tokens)


class DetokenizeBody(Body):
    tokens: Items[int]
