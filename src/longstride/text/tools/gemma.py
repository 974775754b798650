"""Gemma 4's calls are like JSON, but keys are bare and sorted, and a string is raw text between two markers.

<|tool_call>call:weather{city:<|"|>Oslo<|"|>,days:[1,2]}<tool_call|>
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from longstride.text.schemas import Schema, SchemaError, enforcing, map_schemas
from longstride.text.tools.format import ReadArguments, ToolFormat
from longstride.text.tools.history import Message, Turn, with_text_after_calls
from longstride.text.tools.lark import Lark, other_than, raw_string, scalar
from longstride.text.tools.parser import WORDS, Reader, Reading
from longstride.text.tools.schema import Cases, item_at, listed_keys
from longstride.text.tools.tool import Tool
from longstride.text.workarounds.lark import ANY, either, literal, without

_QUOTE = '<|"|>'
_BARE_KEY = r"[^:<{}\[\],\n]+"
# A call could sit inside a string of a JSON answer, so a reply that starts like one has no calls.
_JSON_STARTS = ("{", "[", '"')
# A template with this test leaves out every property that has one of these names.
_HIDING_TEST = "if key not in standard_keys"
_HIDDEN_NAMES = ("description", "type", "properties", "required", "nullable")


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
        with enforcing("tools", tool.name):
            parameters = {"type": "object"} | _spelled_out(declaration["function"]["parameters"])
            if _HIDING_TEST in self._tokenizer.tool_template_source:
                parameters = map_schemas(parameters, _with_names_shown)
            declaration["function"]["parameters"] = parameters
        return declaration

    def _head(self, name: str) -> str:
        if "{" in name:
            raise SchemaError("this model cannot call a tool with '{' in its name")
        return f"call:{name}{{"

    def _arguments_rule(self, lark: Lark, tool: Tool) -> str:
        return _Values(lark, tool.schema()).arguments()

    def _free_rule(self, lark: Lark, calls: str) -> str:
        prose = f"{ANY} & ~({either(map(literal, _JSON_STARTS))} {ANY})"
        return f"{lark.terminal(without(ANY, self.opener))} | {lark.until(prose, self.opener)} {calls}"

    def _read_start(self, reader: Reader, openings: Mapping[str, object]) -> Reading[str | None]:
        if (yield from reader.peek()) in _JSON_STARTS:
            return None
        return (yield from self._read_content(reader, openings))

    def _arguments_reader(self, tool: Tool) -> ReadArguments:
        return _read_arguments


class _Values:
    """The rules for one tool's values."""

    def __init__(self, lark: Lark, root: Schema) -> None:
        self._lark = lark
        self._root = root
        self._cases = Cases(root)
        self._rules: dict[str, str] = {}

    def arguments(self) -> str:
        if not (cases := self._cases.of(self._root)):
            raise SchemaError("no arguments fit it")
        return either(f'{self._members(case)} "}}"' for case in cases)

    def _value(self, schema: object) -> str:
        key = json.dumps(schema)
        if key not in self._rules:
            self._rules[key] = self._lark.reserve()
            cases = self._cases.of(schema)
            options = [self._case(case) for case in cases if case["type"] != "string"]
            if strings := [raw_string(case, _QUOTE) for case in cases if case["type"] == "string"]:
                options.append(self._string(either(strings)))
            self._lark.define(self._rules[key], either(options))
        return self._rules[key]

    def _case(self, case: Schema) -> str:
        if case["type"] == "object":
            return f'"{{" {self._members(case)} "}}"'
        if case["type"] == "array":
            return f'"[" {self._items(case)} "]"'
        return scalar(self._lark, case)

    def _string(self, allowed: str) -> str:
        return f"{self._lark.text(_QUOTE)} {self._lark.until(allowed, _QUOTE)}"

    def _key(self, key: str) -> str:
        if re.fullmatch(_BARE_KEY, key):
            return literal(f"{key}:")
        return f'{self._string(raw_string({"const": key}, _QUOTE))} ":"'

    def _members(self, case: Schema) -> str:
        members, others = self._cases.members(case)
        members.sort(key=lambda member: member.key.lower())  # as the template's dictsort does
        listed = [(f"{self._key(key)} {self._value(schema)}", required) for key, schema, required in members]
        other = None
        if others is not False:
            name = other_than(f"/{_BARE_KEY}/", listed_keys(case))
            other = self._lark.terminal(f'{name} ":"') + " " + self._value(others)
        return self._lark.members(listed, other, '","')

    def _items(self, case: Schema) -> str:
        least, most = case.get("minItems", 0), case.get("maxItems")
        items = []  # one for each place that has its own schema, and one for the rest
        for place in range(len(case.get("prefixItems", ())) + 1):
            if place == most or not self._cases.of(item_at(case, place)):
                most = place
                break
            items.append(self._value(item_at(case, place)))
        if most is not None and most < least:
            raise SchemaError("no array fits its 'minItems'")
        rule = ""
        if items and most != len(items):
            counts = f"{max(least - len(items), 0)},{'' if most is None else most - len(items)}"
            rule = f'("," {items[-1]}){{{counts}}}'
        for place, item in reversed(list(enumerate(items))):
            comma = '","' if place else ""
            rule = self._lark.rule(f"({comma} {item} {rule}){'' if place < least else '?'}")
        return rule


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


def _with_names_shown(schema: Schema) -> Schema:
    """Adds a space to names that the template hides. Given no properties, it would list keywords."""
    properties = schema.get("properties", {} if schema.get("type") == "object" else None)
    if not isinstance(properties, Mapping):
        return schema
    shown = {f"{key} " if key in _HIDDEN_NAMES else key: value for key, value in properties.items()}
    return schema | {"properties": shown}


def _spelled_out(root: Schema) -> Schema:
    """Puts in what simple references and unions stand for, since the template shows neither."""
    definitions = {
        f"#/{section}/{name}": schema
        for section in ("$defs", "definitions")
        for name, schema in root.get(section, {}).items()
    }
    inside: list[str] = []
    budget = 200  # references can multiply without being recursive

    def simplify(schema: Schema) -> Schema:
        nonlocal budget
        if (name := schema.get("$ref")) in definitions and name not in inside and budget:
            budget -= 1
            inside.append(name)
            target = map_schemas(definitions[name], simplify)
            inside.pop()
            if isinstance(target, dict):
                schema = target | {key: value for key, value in schema.items() if key != "$ref"}
        match schema:
            case {"anyOf": [dict(only), {"type": "null"}] | [{"type": "null"}, dict(only)], **rest}:
                return only | rest | {"nullable": True}
            case {"type": [kind, "null"] | ["null", kind]}:
                return schema | {"type": kind, "nullable": True}
        return schema

    shown = {key: value for key, value in root.items() if key not in ("$defs", "definitions")}
    return dict(map_schemas(shown, simplify))
