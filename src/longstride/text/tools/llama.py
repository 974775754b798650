"""Llama 3: the whole reply is one call, with or without <|python_tag|> before it.

{"name": "weather", "parameters": {"city": "Oslo"}}
"""

import json
from collections.abc import Mapping
from typing import Any

from longstride.errors import RequestError
from longstride.text.grammars.lark import Lark
from longstride.text.tools.format import ToolFormat
from longstride.text.tools.history import Message, Turn
from longstride.text.tools.parser import Reader, Reading
from longstride.text.tools.tool import Tool
from longstride.text.workarounds.lark import ANY, literal

_TAG = "<|python_tag|>"


class Llama(ToolFormat):
    signs = ("<|start_header_id|>ipython", '"parameters": ')
    markers = (_TAG,)
    opener = _TAG
    tail = "}"

    def _messages(self, turns: list[Turn]) -> list[Message]:
        """The template takes one call a turn, and no text with it."""
        messages = []
        for turn in turns:
            if turn.message["content"] or not turn.calls:
                messages.append(turn.without_calls)
            for call in turn.calls:
                messages += [turn.message | {"tool_calls": [call]}, *turn.results_of(call)]
        return messages

    def _head(self, name: str) -> str:
        return "".join(_head_pieces(name))

    def _head_rule(self, lark: Lark, tool: Tool) -> str:
        # Cut as any JSON is cut, or the lexer would run past the start of a JSON answer.
        return " ".join(map(literal, _head_pieces(tool.name)))

    def _opener_rule(self, lark: Lark) -> str:
        return f"{lark.text(_TAG)}?"

    def _free_rule(self, lark: Lark, calls: str) -> str:
        text = lark.terminal(f'{ANY} & ~(("{{" | {literal(_TAG)}) {ANY})')
        return f"{text} | {self._opener_rule(lark)} {calls}"

    def _json_content_rule(self, lark: Lark, schema: Mapping[str, Any]) -> str:
        """Rules out one of a call's keys, since an answer with both could not be told from a call."""
        listed = schema.get("properties", {})
        if not isinstance(listed, Mapping):
            return super()._json_content_rule(lark, schema)  # which refuses it
        for key in ("parameters", "name"):
            if key not in listed:
                return super()._json_content_rule(lark, {**schema, "properties": {**listed, key: False}})
        raise RequestError(
            "This model cannot have both tools and a JSON answer with the properties 'name' and "
            "'parameters': its tool calls look the same.",
            "tools",
        )

    def _read_start(
        self, reader: Reader, openings: Mapping[str, object], only_first: bool
    ) -> Reading[str | None]:
        found = yield from reader.choose([*openings, *(text.removeprefix(_TAG) for text in openings)])
        return found and _TAG + found.removeprefix(_TAG)


def _head_pieces(name: str) -> list[str]:
    return ["{", '"name"', ": ", json.dumps(name, ensure_ascii=False), ", ", '"parameters"', ": "]
