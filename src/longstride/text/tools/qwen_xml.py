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
from collections import defaultdict
from collections.abc import Sequence, Set

from longstride.text.grammars.cases import Case, Node, Others, objects
from longstride.text.grammars.lark import Lark
from longstride.text.grammars.values import Values, other_keys
from longstride.text.schemas import SchemaError
from longstride.text.tools.format import ReadArguments
from longstride.text.tools.hermes import Hermes
from longstride.text.tools.parser import WORDS, Reader, Reading
from longstride.text.tools.raw import RawValues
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
        parameters = _Parameters(tool)
        values = _Values(lark, parameters, strict=tool.strict)
        return either(values.members(shape, literal(_END)) for shape in parameters.shapes)

    def _arguments_reader(self, tool: Tool) -> ReadArguments:
        return _Parameters(tool).read


class _Parameters:
    """A tool's parameters, each with the types that it has in any shape of the arguments."""

    def __init__(self, tool: Tool) -> None:
        self.shapes = objects(tool.arguments())
        self.types: dict[str, set[str]] = defaultdict(set)
        self.other_types: set[str] = set()
        for shape in self.shapes:
            self.other_types.update(case.type for others in shape.others for case in others.value.cases)
            for key, value, _ in shape.members:
                if _OPENED in key:
                    raise SchemaError(
                        f"the name of its property {key!r} holds {_OPENED!r}, which ends a name"
                    )
                self.types[key].update(case.type for case in value.cases)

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
            if not (yield from _read_value(reader, self.types.get(key, self.other_types))):
                return False
            yield from reader.skip("\n")
            separator = ", "
        if tag is not None:
            reader.arguments("}")
        return tag is not None


class _Values(RawValues):
    """Writes the parameters. What lies inside an object or an array is JSON."""

    comma = ""
    delimiter = _CLOSE

    def __init__(self, lark: Lark, parameters: _Parameters, *, strict: bool) -> None:
        super().__init__(lark, strict=strict)
        self._parameters = parameters
        self._json = Values(lark, strict=strict)

    def member(self, key: str, value: Node) -> str:
        return f"{literal(_OPEN + key + _OPENED)} {self._parameter(value.cases, self._parameters.types[key])}"

    def other_member(self, others: Others, listed: Sequence[str]) -> str:
        name = other_keys(r"/[^>\n]+/", others, list(self._parameters.types))
        opening = self.lark.terminal(f"{literal(_OPEN)} {name} {literal(_OPENED)}")
        return f"{opening} {self._parameter(others.value.cases, self._parameters.other_types)}"

    def _parameter(self, cases: Sequence[Case], types: Set[str]) -> str:
        options = []
        if nested := [case for case in cases if case.type in _BRACKETS]:
            options.append(f"{self._json.any_of(nested)} {literal(_CLOSE)}")
        if words := [case for case in cases if case.type in _WORDS]:
            options.append(f"{self.any_of(words)} {literal(_CLOSE)}")
        if strings := [case for case in cases if case.type == "string"]:
            taken = [f'/{word}/ ("\\n" {ANY})?' for kind, word in _WORDS.items() if kind in types]
            taken += [f'"{bracket}" {ANY}' for kind, bracket in _BRACKETS.items() if kind in types]
            options.append(self.raw_strings(strings, taken))
        return self.lark.rule(f'{either(options)} "\\n"')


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
