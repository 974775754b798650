"""Mistral: a JSON list of calls. The ids that the model makes up are dropped.

[TOOL_CALLS][{"name": "weather", "arguments": {"city": "Oslo"}, "id": "a1B2c3D4e"}]
"""

from hashlib import sha256

from longstride.text.grammars.lark import Lark
from longstride.text.tools.format import ToolFormat
from longstride.text.tools.history import Message, Turn, with_text_after_calls
from longstride.text.tools.parser import Reader, Reading
from longstride.text.workarounds.lark import literal

_ID = ', "id": "'


class Mistral(ToolFormat):
    signs = ("[TOOL_CALLS][", "[AVAILABLE_TOOLS]")
    markers = ("[TOOL_CALLS]",)
    opener = "[TOOL_CALLS]"
    lead = "["
    tail = "}"
    separator = ", "
    end = "]"

    def _messages(self, turns: list[Turn]) -> list[Message]:
        messages: list[Message] = []
        for turn in with_text_after_calls(turns):
            if (
                turn.message["role"] == "user"
                and messages
                and messages[-1].keys() & {"tool_calls", "tool_call_id"}
            ):
                messages.append({"role": "assistant", "content": ""})  # the template wants an answer between
            calls = [call | {"id": _short(call["id"])} for call in turn.calls]
            messages.append(turn.message | ({"tool_calls": calls} if calls else {}))
            messages += [result | {"tool_call_id": _short(result["tool_call_id"])} for result in turn.results]
        # The template puts the system prompt in the last user turn, but loses it if results follow.
        users = [message for message in messages if message["role"] == "user"]
        if users and messages[0]["role"] == "system":
            users[-1]["content"] = f"{messages.pop(0)['content']}\n\n{users[-1]['content']}"
        return messages

    def _tail_rule(self, lark: Lark) -> str:
        return f'({literal(_ID)} /[A-Za-z0-9]{{9}}"/)? {lark.text(self.tail)}'

    def _read_tail(self, reader: Reader) -> Reading[None]:
        if (yield from reader.skip(_ID)):
            yield from reader.through('"', lambda _: None)
        yield from reader.skip(self.tail)


def _short(call_id: str) -> str:
    """The template insists on nine letters or digits."""
    return sha256(call_id.encode()).hexdigest()[:9]
