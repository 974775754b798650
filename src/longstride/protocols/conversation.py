"""What the protocols' conversations share: text parts, roles, and their reduction to a `Chat`."""

from collections.abc import Container, Iterable
from itertools import groupby, takewhile
from typing import Annotated, Any, Literal, Protocol

from longstride.errors import RequestError
from longstride.protocols.fields import Fields, Items, Json, string_as
from longstride.server.backend import Chat
from longstride.text.tools import Tool

# Some coding agents open the system prompt with this line. It changes on each request, so with it the
# prefix cache would never hit.
_BILLING_HEADER = "x-anthropic-billing-header"


class TextPart(Fields):
    type: Literal["text"]
    text: str


Content = Annotated[Items[TextPart], string_as(lambda text: {"type": "text", "text": text})]


class _HasText(Protocol):
    text: str


def message(role: str, parts: Iterable[_HasText], **fields: Any) -> Json:
    """A message as chat templates take it, or {} if it was only a billing header. Empty fields go."""
    texts = [part.text for part in parts]
    if role in ("system", "developer"):
        role = "system"  # few templates know the developer role
        if texts and texts[0].startswith(_BILLING_HEADER):
            texts[0] = texts[0].partition("\n")[2]
            if not any(texts):
                return {}
    return {"role": role, "content": "".join(texts), **{key: value for key, value in fields.items() if value}}


def join_runs(messages: Iterable[Json], roles: Container[str]) -> list[Json]:
    """Neighbouring messages of one of these roles become one."""
    joined: list[Json] = []
    for role, group in groupby(filter(None, messages), key=lambda each: each["role"]):
        run = list(group)
        joined += [_joined(role, run)] if role in roles else run
    return joined


def _joined(role: str, run: list[Json]) -> Json:
    def text(key: str) -> str:
        return "\n\n".join(each[key] for each in run if each.get(key))

    calls = [call for each in run for call in each.get("tool_calls", ())]
    joined = message(role, (), reasoning_content=text("reasoning_content"), tool_calls=calls)
    return joined | {"content": text("content")}


def thinks(effort: str | None) -> bool | None:
    """Templates have a switch, and no levels."""
    return None if effort is None else effort != "none"


def chat(
    messages: Iterable[Json],
    template_kwargs: Json,
    tools: list[Tool],
    *,
    thinking: bool | None = None,
    continues: bool = False,
    add_generation_prompt: bool = True,
) -> Chat:
    """If it `continues`, the last message is the start of the answer."""
    kept = [message for message in messages if message]
    opening = list(takewhile(lambda message: message["role"] == "system", kept))
    if len(opening) > 1:  # agents send several, and some templates take only one
        kept[: len(opening)] = [opening[0] | {"content": "\n\n".join(m["content"] for m in opening)}]
    if thinking is not None:
        template_kwargs = {"enable_thinking": thinking} | template_kwargs
    if not continues:
        return Chat(kept, template_kwargs, add_generation_prompt, tools=tools)
    if len(kept) < 2 or kept[-1]["role"] != "assistant":
        raise RequestError("To be continued, the last message must be an assistant's reply.", "messages")
    if "tool_calls" in kept[-1]:
        raise RequestError("The last message has tool calls, so their results must follow it.", "messages")
    return Chat(kept[:-1], template_kwargs, answer_start=kept[-1]["content"], tools=tools)
