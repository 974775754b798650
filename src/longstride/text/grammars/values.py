"""Writes the Lark for a schema's values: as JSON, or as a tool format's subclass spells them."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from longstride.text.grammars.cases import Array, Case, Constants, Node, Number, Object, Others, String
from longstride.text.grammars.embedding import embed
from longstride.text.grammars.lark import Lark
from longstride.text.grammars.members import Members, write_members
from longstride.text.grammars.pruning import unique_values
from longstride.text.grammars.reading import read_schema
from longstride.text.schemas import SchemaError
from longstride.text.workarounds.lark import either, literal
from longstride.text.workarounds.regexes import Respell, in_json, searching


def json_answer(lark: Lark, schema: Mapping[str, Any]) -> str:
    """An expression for the JSON that is valid under a response format, with keys in the schema's order."""
    return Values(lark, strict=True, any_order=False).value(read_schema(schema, strict=True))


class Values:
    """Writes JSON in one layout, so that no token goes on whitespace and all punctuation is forced."""

    comma = '", "'

    def __init__(self, lark: Lark, *, strict: bool, any_order: bool = True) -> None:
        self.lark = lark
        self.strict = strict
        self._any_order = any_order
        self._rules: dict[Node, str | None] = {}  # None while a node is being written
        self._members: dict[tuple[Members, str, str], str] = {}

    def value(self, node: Node) -> str:
        if node in self._rules:
            name = self._rules[node] = self._rules[node] or self.lark.reserve()
            return name
        self._rules[node] = None
        body = self.any_of(node.cases)
        if recursive := self._rules[node]:
            self.lark.define(recursive, body)
        name = self._rules[node] = recursive or self.lark.rule(body)
        return name

    def any_of(self, cases: Sequence[Case]) -> str:
        options = [self.strings(strings)] if (strings := [c for c in cases if c.type == "string"]) else []
        words = []
        for case in cases:
            if isinstance(case, Object):
                options.append(f'"{{" {self.members(case, literal("}"))}')
            elif isinstance(case, Array):
                options.append(f'"[" {self._items(case)}')
            elif isinstance(case, Number):
                options.append(self.lark.json(case.schema))
            elif isinstance(case, Constants) and case.type != "string":
                words += [word for value in case.values for word in self.spellings(value)]
        if words:  # one terminal, since the parser limits the alternatives of a rule
            options.append(self.lark.terminal(either(map(literal, words))))
        return either(options)

    def spellings(self, constant: object) -> list[str]:
        return [json.dumps(constant, ensure_ascii=False)]

    def strings(self, cases: Sequence[Case]) -> str:
        options = []
        for case in cases:
            if isinstance(case, String):
                options.append(
                    embed(self.lark, case.grammar) if case.grammar else self.lark.json(case.schema())
                )
        if texts := [
            text for c in cases if isinstance(c, Constants) for v in c.values for text in self.spellings(v)
        ]:
            options.append(self.lark.terminal(either(map(literal, texts))))
        return either(options)

    def member(self, key: str, value: Node) -> str:
        return f'{literal(json.dumps(key, ensure_ascii=False))} ": " {self.value(value)}'

    def other_member(self, others: Others, listed: Sequence[str]) -> str:
        # A key has one spelling, so no escape can pass off a listed key as another.
        spelled = [json.dumps(key, ensure_ascii=False)[1:-1] for key in listed]
        name = other_keys(f"/{in_json('(?s:.*)')}/", others, spelled, in_json)
        key = self.lark.terminal(f'"\\"" {name} "\\""')
        return f'{key} ": " {self.value(others.value)}'

    def members(self, case: Object, closer: str) -> str:
        listed = tuple(
            (self.member(key, value), needed) for key, value, needed in case.members if value.cases
        )
        keys = [member.key for member in case.members]
        others = tuple(self.other_member(kind, keys) for kind in case.others)
        try:
            return self._written(Members(listed, others, case.least, case.most, self._any_order), closer)
        except SchemaError:
            if self.strict:
                raise
            return self._written(Members(listed, others, 0, case.most, self._any_order), closer)

    def _written(self, members: Members, closer: str) -> str:
        key = members, self.comma, closer
        if key not in self._members:
            self._members[key] = write_members(self.lark, *key)
        return self._members[key]

    def _items(self, case: Array) -> str:
        least, most = case.least, case.most
        if case.unique:
            choices = tuple((self.any_of([constant]), False) for constant in unique_values(case))
            return self._written(Members(choices, (), least, most, any_order=True), '"]"')
        items = [self.value(item) for item in [*case.prefix, case.rest][:most]]
        rule = ""
        if items and most != len(items):
            counts = f"{max(least - len(items), 0)},{'' if most is None else most - len(items)}"
            rule = f"({self.comma} {items[-1]}){{{counts}}}"
        for place, item in reversed(list(enumerate(items))):
            rule = self.lark.rule(
                f"({self.comma if place else ''} {item} {rule}){'' if place < least else '?'}"
            )
        return f'{rule} "]"'


def other_keys(allowed: str, others: Others, listed: Sequence[str], respell: Respell = str) -> str:
    """A terminal expression for the texts of `allowed` that are keys of `others`."""
    parts = [allowed, *(searching(pattern, respell) for pattern in others.matching)]
    parts += [f"~{searching(pattern, respell)}" for pattern in others.avoiding]
    parts += [f"~{either(map(literal, listed))}"] if listed else []
    return f"({' & '.join(parts)})"
