"""Writes grammars in llguidance's Lark.

Its lexer is greedy and never backs up. So text and the plain-text delimiter that ends it must be one
terminal, and of two terminals that can start together, the shorter must not be a prefix of the longer.
"""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from llguidance import regex_to_lark

from longstride.errors import RequestError
from longstride.text.schemas import for_llguidance
from longstride.text.tools.parser import WORDS
from longstride.text.tools.schema import Schema, refuse

Spell = Callable[[str], int | None]

ANY = "/(?s:.*)/"
_PATTERN_PIECE = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|\(\?<?[=!]|.", re.DOTALL)
_NOT_REGULAR = re.compile(r"[$^]|\\[bBAZzk1-9]|\(\?<?[=!]")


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


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(dict.fromkeys(options))})"


def without(allowed: str, delimiter: str) -> str:
    """The texts of `allowed` that lack `delimiter`, whose first character must not recur in it.

    Written as a plain regex: with Lark's `~`, a length limit beside it runs the lexer out of fuel.
    """
    first, *rest = (f"\\x{{{ord(character):x}}}" for character in delimiter)
    astray = ""  # what may follow the first character: the delimiter stops short, or goes wrong
    for expected in reversed(rest):
        further = f"|{expected}{astray}" if astray else ""
        astray = f"(?:[^{first}{expected}][^{first}]*{further})?"
    return f"({allowed}) & /[^{first}]*(?:{first}{astray})*/"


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
        raise RequestError(f"a value of its 'enum' or 'const' holds {delimiter!r}, which ends a string")
    else:
        parts = [literal(case["const"])]
    if "pattern" in case:
        parts.append(_search(case["pattern"]))
    return " & ".join(parts)


def _search(pattern: str) -> str:
    """A schema's pattern may match anywhere, while a terminal matches the whole text and has no anchors."""
    branches: list[list[str]] = [[]]
    depth = 0
    for piece in _PATTERN_PIECE.findall(pattern):
        depth += piece.startswith("(") - (piece == ")")
        if piece == "|" and depth == 0:
            branches.append([])
        else:
            branches[-1].append(piece)
    options = []
    for pieces in branches:
        at_start, at_end = pieces[:1] == ["^"], pieces[-1:] == ["$"]
        inner = pieces[at_start : len(pieces) - at_end]
        if any(map(_NOT_REGULAR.fullmatch, inner)):
            refuse("pattern", "with look-around, a back-reference or an inner anchor")
        regex = regex_to_lark("".join(inner), "dw")
        options.append(f"{'' if at_start else ANY} /(?:{regex})/ {'' if at_end else ANY}")
    return either(options)
