"""From a client's messages to those that a chat template is given, the same whichever door they came by."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby, takewhile
from typing import Any

from pydantic_core import from_json

from longstride.session.query import Call, Message

Json = dict[str, Any]

# Some coding agents open the system prompt with this line. It changes on each request, so with it the
# prefix cache would never hit.
_BILLING_HEADER = "x-anthropic-billing-header"
_REASONING_KEYS = ("reasoning_content", "thinking")  # templates differ in where they look for it


def template_messages(messages: Sequence[Message]) -> list[Json]:
    """Neighbouring turns of one speaker become one, and so do the opening system messages."""
    plain = list(filter(None, map(_plain, messages)))
    opening = list(takewhile(lambda message: message["role"] == "system", plain))
    joined = [_joined(opening)] if opening else []
    for (role, _), run in groupby(plain[len(opening) :], lambda each: (each["role"], each.get("name"))):
        turns = list(run)
        joined += [_joined(turns)] if role in ("user", "assistant") else turns
    return joined


def _plain(message: Message) -> Json | None:
    role, texts = message.role, list(message.parts)
    if role in ("system", "developer"):
        role = "system"  # few templates know the developer role
        if texts and texts[0].startswith(_BILLING_HEADER):
            texts[0] = texts[0].partition("\n")[2]
            if not any(texts):
                return None
    fields = {
        "name": message.name,
        **dict.fromkeys(_REASONING_KEYS, message.reasoning),
        "tool_calls": [_plain_call(call) for call in message.calls],
        "tool_call_id": message.call_id,
    }
    return {"role": role, "content": "".join(texts), **{key: value for key, value in fields.items() if value}}


def _plain_call(call: Call) -> Json:
    arguments = _closed(call.arguments) if isinstance(call.arguments, str) else call.arguments
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def _closed(arguments: str) -> object:
    """Clients send back a call that the token limit cut off. Refusing it would end their conversation."""
    try:
        from_json(arguments)
    except ValueError as error:
        if str(error).startswith("EOF"):  # pydantic has no other sign that the text only ends too soon
            with suppress(ValueError):
                return from_json(arguments, allow_partial="trailing-strings")
    return arguments


def _joined(run: list[Json]) -> Json:
    texts = {
        key: "\n\n".join(filter(None, (m.get(key) for m in run))) for key in ("content", *_REASONING_KEYS)
    }
    calls = [call for message in run for call in message.get("tool_calls", ())]
    return run[0] | {key: value for key, value in (*texts.items(), ("tool_calls", calls)) if value}
