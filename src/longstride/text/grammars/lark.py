"""Writes grammars in llguidance's Lark."""

import json
import re
from collections.abc import Callable, Sequence

from longstride.text.schemas import Schema
from longstride.text.workarounds.json_schema import for_llguidance
from longstride.text.workarounds.lark import ALWAYS, literal, without

Spell = Callable[[str], int | None]


class Lark:
    """Collects definitions. Methods return expressions for use in rules."""

    def __init__(self, markers: Sequence[str] = (), spell: Spell = lambda _: None) -> None:
        self._tokens = {marker: token for marker in markers if (token := spell(marker)) is not None}
        self._marker = re.compile(f"({'|'.join(map(re.escape, self._tokens)) or '(?!)'})")
        self._names: dict[tuple[str, str], str] = {}
        self._lines: list[str] = []

    def source(self, start: str) -> str:
        return f"start: {start}\n" + "".join(filter(None, self._lines))

    def reserve(self, prefix: str = "r") -> str:
        """A name to `define` later, so that a rule can refer to itself."""
        self._lines.append("")
        return f"{prefix}{len(self._lines) - 1}"

    def define(self, name: str, body: str, *, parametric: bool = False) -> None:
        self._lines[int(name[1:])] = f"{name}{'::_' * parametric}: {body or literal('')}\n"

    def common(self, terminal: str) -> str:
        """One of the terminals that Lark itself defines."""
        name = self.reserve("T")
        self._lines[-1] = f"%import common.{terminal} -> {name}\n"
        return name

    def entry(self, parametric: str) -> str:
        """The one way into a parametric rule. llguidance panics if recursion gives it a new number."""
        return self.rule(f"{parametric}::0x0")

    def parametric(self, body: str) -> str:
        """A rule that carries a number, and passes it on."""
        return self._named("p", f"{body} {ALWAYS}")

    def rule(self, body: str) -> str:
        return self._named("r", body)

    def terminal(self, body: str) -> str:
        return self._named("T", body)

    def json(self, schema: Schema) -> str:
        """A JSON string or number, as llguidance compiles its schema."""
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

    def _named(self, prefix: str, body: str) -> str:
        if (prefix, body) not in self._names:
            self._names[prefix, body] = self.reserve(prefix)
            self.define(self._names[prefix, body], body, parametric=prefix == "p")
        return self._names[prefix, body]
