"""Qwen3.5's XML. A string is raw text, and any other value is JSON, so only the schema tells them apart.

<tool_call>
<function=weather>
<parameter=city>
Oslo
</parameter>
</function>
</tool_call>
"""

import re
from collections.abc import Set

from longstride.text.schemas import SchemaError
from longstride.text.tools.format import ReadArguments
from longstride.text.tools.hermes import Hermes
from longstride.text.tools.lark import Lark, other_than, raw_string, scalar
from longstride.text.tools.parser import WORDS, Reader, Reading
from longstride.text.tools.schema import Cases, listed_keys
from longstride.text.tools.tool import Tool
from longstride.text.workarounds.lark import ANY, either, literal

_OPEN, _OPENED, _CLOSE, _END = "<parameter=", ">\n", "\n</parameter>", "</function>"

# Where a parameter may be a string or something else, it is the other if its first line is one of these
# words, or if it starts with that type's bracket.
_WORDS = {
    "null": "null|None",
    "boolean": "true|True|false|False",
    "integer": "-?(0|[1-9][0-9]*)",
    "number": r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?",
}
_BRACKETS = {"object": "{", "array": "["}


class QwenXml(Hermes):
    signs = ("<tool_call>\n<function=", _OPEN)
    tail = "\n</tool_call>"

    def _head(self, name: str) -> str:
        return f"<function={name}>\n"

    def _arguments_rule(self, lark: Lark, tool: Tool) -> str:
        return f"{_Parameters(tool).rule(lark)} {literal(_END)}"

    def _arguments_reader(self, tool: Tool) -> ReadArguments:
        return _Parameters(tool).read


class _Parameters:
    def __init__(self, tool: Tool) -> None:
        schema = tool.schema()
        self._cases = Cases(schema)
        cases = self._cases.of(schema)
        self._shapes = [self._cases.members(case) for case in cases]
        self._listed = [key for case in cases for key in listed_keys(case)]
        self._types: dict[str, set[str]] = {}
        self._other_types: set[str] = set()
        for members, others in self._shapes:
            self._other_types |= {case["type"] for case in self._cases.of(others)}
            for key, member, _ in members:
                if "\n" in key:
                    raise SchemaError(f"the name of its property {key!r} has a line break")
                self._types.setdefault(key, set()).update(case["type"] for case in self._cases.of(member))

    def rule(self, lark: Lark) -> str:
        if not self._shapes:
            raise SchemaError("no arguments fit it")
        shapes = []
        for members, others in self._shapes:
            listed = [
                (f"{literal(_OPEN + key + _OPENED)} {self._value(lark, schema, self._types[key])}", required)
                for key, schema, required in members
            ]
            other = None
            if others is not False:
                name = other_than(r"/[^>\n]+/", self._listed)
                opening = lark.terminal(f"{literal(_OPEN)} {name} {literal(_OPENED)}")
                other = f"{opening} {self._value(lark, others, self._other_types)}"
            shapes.append(lark.members(listed, other))
        return either(shapes)

    def _value(self, lark: Lark, schema: object, types: Set[str]) -> str:
        strings, options = [], []
        for case in self._cases.of(schema):
            if case["type"] == "string":
                strings.append(raw_string(case, _CLOSE))
            elif case["type"] in _BRACKETS:
                options.append(f"{lark.json(self._cases.standalone(case))} {literal(_CLOSE)}")
            else:
                options.append(f"{scalar(lark, case)} {literal(_CLOSE)}")
        if strings:
            taken = [f'/{word}/ ("\\n" {ANY})?' for kind, word in _WORDS.items() if kind in types]
            taken += [f'"{bracket}" {ANY}' for kind, bracket in _BRACKETS.items() if kind in types]
            options.append(lark.until(either(strings) + (f" & ~{either(taken)}" if taken else ""), _CLOSE))
        return lark.rule(f'{either(options)} "\\n"')

    def read(self, reader: Reader) -> Reading[bool]:
        reader.arguments("{")
        separator = ""
        while (tag := (yield from reader.choose((_OPEN, _END)))) == _OPEN:
            pieces: list[str] = []
            opened = yield from reader.through(_OPENED, pieces.append)
            key = "".join(pieces)
            reader.arguments(f'{separator}"')
            reader.escaped(key)
            if not opened:
                return False
            reader.arguments('": ')
            if not (yield from _read_value(reader, self._types.get(key, self._other_types))):
                return False
            yield from reader.skip("\n")
            separator = ", "
        if tag is not None:
            reader.arguments("}")
        return tag is not None


def _read_value(reader: Reader, types: Set[str]) -> Reading[bool]:
    first = yield from reader.peek()
    if any(first == bracket and kind in types for kind, bracket in _BRACKETS.items()):
        return (yield from reader.json()) and (yield from reader.skip(_CLOSE))
    word = ""
    if patterns := [pattern for kind, pattern in _WORDS.items() if kind in types]:
        word = yield from reader.word()
        after = yield from reader.peek()
        fits = after in ("\n", "") and any(re.fullmatch(pattern, word) for pattern in patterns)
        if fits or not (after or "string" in types):
            reader.arguments(WORDS.get(word, word))
            return (yield from reader.skip(_CLOSE))
    return (yield from reader.string(_CLOSE, word))
