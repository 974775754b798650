"""Writes grammars in llguidance's Lark."""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from longstride.text.schemas import Schema, SchemaError
from longstride.text.tools.parser import WORDS
from longstride.text.workarounds.json_schema import for_llguidance
from longstride.text.workarounds.lark import either, literal, searching, without

Spell = Callable[[str], int | None]


class Lark:
    """Collects definitions. Methods return expressions for use in rules."""

    def __init__(self, markers: Sequence[str], spell: Spell) -> None:
        self._tokens = {marker: token for marker in markers if (token := spell(marker)) is not None}
        self._marker = re.compile(f"({'|'.join(map(re.escape, self._tokens)) or '(?!)'})")
        self._names: dict[tuple[str, str], str] = {}
        self._bodies: dict[str, str] = {}

    def source(self, start: str) -> str:
        return "".join(f"{name}: {body}\n" for name, body in {"start": start, **self._bodies}.items())

    def reserve(self, prefix: str = "r") -> str:
        """A name to `define` later, so that a rule can refer to itself."""
        name = f"{prefix}{len(self._bodies)}"
        self._bodies[name] = ""
        return name

    def define(self, name: str, body: str) -> None:
        self._bodies[name] = body or '""'

    def rule(self, body: str) -> str:
        return self._named("r", body)

    def terminal(self, body: str) -> str:
        return self._named("T", body)

    def json(self, schema: Mapping[str, Any]) -> str:
        return self.rule(f"%json {json.dumps(for_llguidance(schema))}")

    def text(self, text: str) -> str:
        """Fixed text, in which a marker that is a special token must be that token."""
        pieces = filter(None, self._marker.split(text))
        return " ".join(f"<[{self._tokens[p]}]>" if p in self._tokens else literal(p) for p in pieces)

    def until(self, allowed: str, delimiter: str) -> str:
        """Text that matches the terminal expression `allowed`, up to and including the first `delimiter`."""
        body = without(allowed, delimiter)
        if delimiter in self._tokens:
            return f"{self.terminal(body)} {self.text(delimiter)}"
        return self.terminal(f"({body}) {literal(delimiter)}")

    def members(self, members: Sequence[tuple[str, bool]], other: str | None, separator: str = "") -> str:
        """Each (expression, required) in order, then any number of `other`, with `separator` between."""
        rest = self.rule(f"({separator} {other})*" if other else "")
        first = self.rule(f"({other} {rest})?" if other else "")
        for member, required in reversed(members):
            first = self.rule(f"{member} {rest}" + ("" if required else f" | {first}"))
            rest = self.rule(f"({separator} {member}){'' if required else '?'} {rest}")
        return first

    def _named(self, prefix: str, body: str) -> str:
        if (prefix, body) not in self._names:
            self._names[prefix, body] = self.reserve(prefix)
            self.define(self._names[prefix, body], body)
        return self._names[prefix, body]


def other_than(allowed: str, texts: Iterable[str]) -> str:
    excluded = [literal(text) for text in texts]
    return f"({allowed} & ~{either(excluded)})" if excluded else allowed


def scalar(lark: Lark, case: Schema) -> str:
    """The numbers, booleans or null that fit `case`."""
    if case["type"] in ("integer", "number"):
        return lark.json(case)
    values = [case["const"]] if "const" in case else [None] if case["type"] == "null" else [True, False]
    return either(literal(word) for word, meaning in WORDS.items() if json.loads(meaning) in values)


def raw_string(case: Schema, delimiter: str) -> str:
    """A terminal expression for the strings that fit `case`, written without escapes."""
    if "const" not in case:
        parts = [f"/(?s:.{{{case.get('minLength', 0)},{case.get('maxLength', '')}}})/"]
    elif delimiter in case["const"]:
        raise SchemaError(f"a value of its 'enum' or 'const' holds {delimiter!r}, which ends a string")
    else:
        parts = [literal(case["const"])]
    if "pattern" in case:
        parts.append(searching(case["pattern"]))
    return " & ".join(parts)
