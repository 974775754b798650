"""Gemma 4's calls are like JSON, but keys are bare, and a string is raw text between two markers.

<|tool_call>call:weather{city:<|"|>Oslo<|"|>,days:[1,2]}<tool_call|>
"""

import re
from collections.abc import Sequence
from typing import Any

from longstride.text.grammars.cases import Case, Constants, Node, Others, objects
from longstride.text.grammars.lark import Lark
from longstride.text.grammars.values import other_keys
from longstride.text.tools.declarations import HIDING_TEST, declared
from longstride.text.tools.format import ReadArguments, ToolFormat
from longstride.text.tools.history import Message, Turn, with_text_after_calls
from longstride.text.tools.parser import WORDS, Reader, Reading
from longstride.text.tools.raw import RawValues
from longstride.text.tools.tool import Tool
from longstride.text.workarounds.lark import either, literal

_QUOTE = '<|"|>'
_BARE_KEY = r"[^:<{}\[\],\n]+"


class Gemma(ToolFormat):
    signs = ("<|tool_call>call:", _QUOTE)
    markers = ("<|tool_call>", "<tool_call|>", _QUOTE)
    opener = "<|tool_call>"
    tail = "<tool_call|>"
    separator = "<|tool_call>"

    def _messages(self, turns: list[Turn]) -> list[Message]:
        # The template would put text that came with calls after their results, and end the model's turn.
        return super()._messages(with_text_after_calls(turns))

    def _declaration(self, tool: Tool) -> dict[str, Any]:
        declaration = tool.declaration()
        hides_names = HIDING_TEST in self._tokenizer.tool_template_source
        return declaration | {"function": declared(declaration["function"], hides_names=hides_names)}

    def _head(self, name: str) -> str:
        return f"call:{name}{{"

    def _arguments_rule(self, lark: Lark, tool: Tool) -> str:
        values = _Values(lark, strict=tool.strict)
        return either(values.members(case, '"}"') for case in objects(tool.arguments()))

    def _arguments_reader(self, tool: Tool) -> ReadArguments:
        return _read_arguments


class _Values(RawValues):
    comma = '","'
    delimiter = _QUOTE

    def strings(self, cases: Sequence[Case]) -> str:
        return f"{self.lark.text(_QUOTE)} {self.raw_strings(cases)}"

    def member(self, key: str, value: Node) -> str:
        if re.fullmatch(_BARE_KEY, key):
            return f"{literal(f'{key}:')} {self.value(value)}"
        return f'{self.strings([Constants("string", [key])])} ":" {self.value(value)}'

    def other_member(self, others: Others, listed: Sequence[str]) -> str:
        key = self.lark.terminal(f'{other_keys(f"/{_BARE_KEY}/", others, listed)} ":"')
        return f"{key} {self.value(others.value)}"


def _read_arguments(reader: Reader) -> Reading[bool]:
    reader.arguments("{")
    closers, wants_key = ["}"], True
    while closers:
        mark = yield from reader.choose((closers[-1], ",", "{", "[", _QUOTE))
        if mark == _QUOTE:
            if not (yield from reader.string(_QUOTE)):
                return False
            if wants_key and (yield from reader.skip(":")):
                reader.arguments(": ")
        elif mark is not None:
            reader.arguments(", " if mark == "," else mark)
            if mark == closers[-1]:
                closers.pop()
            elif mark != ",":
                closers.append("}" if mark == "{" else "]")
        elif wants_key:
            if not ((yield from reader.peek()) and (yield from reader.string(":"))):
                return False
            reader.arguments(": ")
        elif word := (yield from reader.word()):
            reader.arguments(WORDS.get(word, word))
        else:
            return False
        wants_key = mark in ("{", ",") and closers[-1] == "}"
    return True
