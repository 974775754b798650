"""What the protocols' conversations share: text parts, roles, and their reduction to a `Chat`."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal, Protocol

from longstride.errors import RequestError
from longstride.server.backend import Chat
from longstride.server.protocols.fields import Fields, Json, Several, string_as

# Some coding agents open the system prompt with this line. It changes on each request, so with it the
# prefix cache would never hit.
_BILLING_HEADER = "x-anthropic-billing-header"


class TextPart(Fields):
    type: Literal["text"]
    text: str


Content = Annotated[Several[TextPart], string_as(lambda text: {"type": "text", "text": text})]


class _HasText(Protocol):
    text: str


def message(role: str, parts: Iterable[_HasText], **fields: Any) -> Json:
    """A message as chat templates take it, or {} if it was only a billing header."""
    texts = [part.text for part in parts]
    if role in ("system", "developer"):
        role = "system"  # few templates know the developer role
        if texts and texts[0].startswith(_BILLING_HEADER):
            texts[0] = texts[0].partition("\n")[2]
            if not any(texts):
                return {}
    return {"role": role, "content": "".join(texts), **fields}


def chat(
    messages: Iterable[Json],
    template_kwargs: Json,
    *,
    thinking_off: bool = False,
    continues: bool = False,
    add_generation_prompt: bool = True,
) -> Chat:
    """If it `continues`, the last message is the start of the answer."""
    kept = [message for message in messages if message]
    if thinking_off:
        template_kwargs = {"enable_thinking": False} | template_kwargs
    if not continues:
        return Chat(kept, template_kwargs, add_generation_prompt)
    if len(kept) < 2 or kept[-1]["role"] != "assistant":
        raise RequestError("To be continued, the last message must be an assistant's reply.", "messages")
    return Chat(kept[:-1], template_kwargs, answer_start=kept[-1]["content"])
