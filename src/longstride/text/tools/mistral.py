"""Mistral's two formats: a JSON list of calls, and a name and arguments for each.

[TOOL_CALLS][{"name": "weather", "arguments": {"city": "Oslo"}, "id": "a1B2c3D4e"}]
[TOOL_CALLS]weather[CALL_ID]a1B2c3D4e[ARGS]{"city": "Oslo"}
"""

import re
from collections.abc import Sequence
from hashlib import sha256

from longstride.text.grammars.lark import Lark
from longstride.text.tools.format import Encode, ToolFormat
from longstride.text.tools.history import Message, Turn, with_text_after_calls
from longstride.text.tools.parser import Reader, Reading
from longstride.text.tools.tool import Tool
from longstride.text.workarounds.lark import literal

_CALLS, _CALL_ID, _ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
_ID = ', "id": "'


class Mistral(ToolFormat):
    """Mistral Nemo's format. The model's own id comes after the call has been sent, so it is dropped."""

    signs = (f"{_CALLS}[", "[AVAILABLE_TOOLS]")
    markers = (_CALLS,)
    opener = _CALLS
    lead = "["
    tail = "}"
    separator = ", "
    end = "]"

    def _messages(self, turns: list[Turn]) -> list[Message]:
        messages = _alternating(with_text_after_calls(turns), "")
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


class MistralArgs(ToolFormat):
    """The format since Mistral Small 3.2. Of its templates, only that model's has ids."""

    signs = (_CALLS, _ARGS, "[AVAILABLE_TOOLS]")
    markers = (_CALLS, _CALL_ID, _ARGS)
    opener = _CALLS
    separator = _CALLS

    @property
    def _has_ids(self) -> bool:
        return _CALL_ID in self._tokenizer.tool_template_source

    def _encode(self, encode: Encode, messages: list[Message], tools: Sequence[Tool]) -> list[int]:
        if "[THINK]" in self._tokenizer.tool_template_source:
            messages = list(map(_with_thinking_block, messages))
        return super()._encode(encode, messages, tools)

    def _messages(self, turns: list[Turn]) -> list[Message]:
        # The template with ids has no place for text beside a call. The others refuse an empty answer.
        return _alternating(with_text_after_calls(turns), "") if self._has_ids else _alternating(turns, " ")

    def _head(self, name: str) -> str:
        return name + _ARGS

    def _heads(self, name: str) -> list[str]:
        return [name + _ARGS, name + _CALL_ID]

    def _head_rule(self, lark: Lark, tool: Tool) -> str:
        call_id = f"({lark.text(_CALL_ID)} /[A-Za-z0-9]{{9}}/)?" if self._has_ids else ""
        return f"{literal(tool.name)} {call_id} {lark.text(_ARGS)}"

    def _read_id(self, reader: Reader) -> Reading[str]:
        if own_id := (yield from reader.word()):
            yield from reader.skip(_ARGS)
        return own_id


def _alternating(turns: list[Turn], filler: str) -> list[Message]:
    """The messages with short ids, and `filler` as the answer that must come between a call and a user."""
    messages: list[Message] = []
    for turn in turns:
        if (
            turn.message["role"] == "user"
            and messages
            and messages[-1].keys() & {"tool_calls", "tool_call_id"}
        ):
            messages.append({"role": "assistant", "content": filler})
        calls = [call | {"id": _short(call["id"])} for call in turn.calls]
        messages.append(turn.message | ({"tool_calls": calls} if calls else {}))
        messages += [result | {"tool_call_id": _short(result["tool_call_id"])} for result in turn.results]
    return messages


def _with_thinking_block(message: Message) -> Message:
    """The reasoning templates look for earlier reasoning in a block of the content."""
    if message["role"] != "assistant" or not (thinking := message.get("reasoning_content")):
        return message
    blocks = [{"type": "thinking", "thinking": thinking}, {"type": "text", "text": message["content"]}]
    rest = {key: value for key, value in message.items() if key not in ("reasoning_content", "thinking")}
    return rest | {"content": blocks}


def _short(call_id: str) -> str:
    """The templates insist on nine letters or digits. Those that the model wrote are at the id's end."""
    own_id = re.search(r"(?:^|_)([A-Za-z0-9]{9})\Z", call_id)
    return own_id[1] if own_id else sha256(call_id.encode()).hexdigest()[:9]
