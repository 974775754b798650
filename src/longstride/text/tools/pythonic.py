"""LFM2's calls are a Python list. Values are JSON, or Python's own words and single-quoted strings.

<|tool_call_start|>[weather(city="Oslo", hourly=True)]<|tool_call_end|>
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from longstride.text.grammars.cases import Case, Constants, Node, Others, String, objects
from longstride.text.grammars.lark import Lark
from longstride.text.grammars.values import Values, other_keys
from longstride.text.tokenizer import Tokenizer
from longstride.text.tools.format import ReadArguments
from longstride.text.tools.inline import Inline, dump
from longstride.text.tools.parser import WORDS, Reader, Reading
from longstride.text.tools.raw import PythonWords
from longstride.text.tools.tool import Tool
from longstride.text.workarounds.lark import either, literal

_BARE_KEY = r"""[^=(),"' \n][^=(),<\n]*"""  # any other is written as a string
# Of the \u escapes, those of surrogates are left out, since one alone is not text.
_SINGLE_QUOTED = r"""/'(?:[^'\\]|\\['"\\bfnrt]|\\u[0-9a-ce-fA-CE-F][0-9a-fA-F]{3})*'/"""


class Pythonic(Inline):
    signs = ("List of tools: ", "<|im_start|>")
    markers = ("<|tool_call_start|>", "<|tool_call_end|>")
    opener = "<|tool_call_start|>"
    lead = "["
    separator = ", "
    end = "]<|tool_call_end|>"

    def __init__(self, tokenizer: Tokenizer) -> None:
        super().__init__(tokenizer)
        source = tokenizer.tool_template_source
        # Only the later templates write calls, and so show which quotes their models have learnt.
        self._string = _single_quoted if """"'" + arg_value""" in source else dump
        if "</think>" in source and "message.thinking" not in source:
            self.around_reasoning = ("<think>", "</think>")

    def _declaration(self, tool: Tool) -> dict[str, Any]:
        return dict(tool.declaration()["function"])

    def _head(self, name: str) -> str:
        return f"{name}("

    def _arguments_text(self, arguments: Mapping[str, Any]) -> str:
        return (
            ", ".join(f"{_keyword(key)}={_python(value, self._string)}" for key, value in arguments.items())
            + ")"
        )

    def _arguments_rule(self, lark: Lark, tool: Tool) -> str:
        keywords = _Keywords(lark, strict=tool.strict)
        return either(keywords.members(case, '")"') for case in objects(tool.arguments()))

    def _arguments_reader(self, tool: Tool) -> ReadArguments:
        return _read_arguments


class _Values(PythonWords):
    def spellings(self, constant: object) -> list[str]:
        if not isinstance(constant, str):
            return super().spellings(constant)
        return [dump(constant)] + ([f"'{constant}'"] if re.fullmatch(r"[^'\\]*", constant) else [])

    def strings(self, cases: Sequence[Case]) -> str:
        """A string with a pattern, a format or a length has double quotes, in which those can be enforced."""
        is_free = any(case == String() for case in cases if not isinstance(case, Constants))
        return either([super().strings(cases), *[self.lark.terminal(_SINGLE_QUOTED)] * is_free])


class _Keywords(Values):
    """Writes a call's own arguments. The keys of an object inside one are JSON."""

    def __init__(self, lark: Lark, *, strict: bool) -> None:
        super().__init__(lark, strict=strict)
        self._values = _Values(lark, strict=strict)

    def member(self, key: str, value: Node) -> str:
        return f"{literal(f'{_keyword(key)}=')} {self._values.value(value)}"

    def other_member(self, others: Others, listed: Sequence[str]) -> str:
        key = self.lark.terminal(f'{other_keys(f"/{_BARE_KEY}/", others, listed)} "="')
        return f"{key} {self._values.value(others.value)}"


def _keyword(key: str) -> str:
    return key if re.fullmatch(_BARE_KEY, key) else dump(key)


def _single_quoted(text: str) -> str:
    return "'" + re.sub(r"['\\]", r"\\\g<0>", text) + "'"


def _python(value: object, string: Callable[[str], str]) -> str:
    if isinstance(value, str):
        return string(value)
    if isinstance(value, dict):
        return "{" + ", ".join(f"{dump(key)}: {_python(item, dump)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(_python(item, string) for item in value)}]"
    return repr(value) if isinstance(value, bool | None) else dump(value)


def _read_arguments(reader: Reader) -> Reading[bool]:
    reader.arguments("{")
    while not (yield from reader.skip(")")):
        if (yield from reader.skip(", ")):
            reader.arguments(", ")
        if (first := (yield from reader.peek())) == '"':
            has_key = (yield from reader.quoted()) and (yield from reader.skip("="))
        else:
            has_key = bool(first) and (yield from reader.string("="))
        if not has_key:
            return False
        reader.arguments(": ")
        if not (yield from _read_value(reader)):
            return False
    reader.arguments("}")
    return True


def _read_value(reader: Reader) -> Reading[bool]:
    depth = 0
    while True:
        if (yield from reader.peek()) in ('"', "'"):
            if not (yield from reader.quoted()):
                return False
        elif word := (yield from reader.word()):
            reader.arguments(WORDS.get(word, word))
        elif mark := (yield from reader.choose("{[]},: " if depth else "{[")):
            reader.arguments(mark)
            depth += (mark in "{[") - (mark in "}]")
        else:
            return False
        if not depth:
            return True
