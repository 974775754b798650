"""Finds grammars and schemas that no finite text matches. llguidance accepts them, and would never let go."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from longstride.text.schemas import SchemaError, follow, listed

_TOKEN = re.compile(
    r"""(?P<head>^[ \t]*[?!]*(?P<defined>[A-Za-z_][\w-]*)[ \t]*(?:\.[ \t]*-?\d+[ \t]*)?
           (?:\[(?:"(?:\\.|[^"\\])*"|/(?:\\.|[^/\\])+/|[^]"/])*\])?(?:\.-?\d+)?[ \t]*:(?!:))
      | (?P<opaque>%(?:json|regex|llguidance)\s*)
      | (?://|\#|%(?:import|ignore|declare))[^\n]*
      | ->[ \t]*[\w-]+
      | (?P<literal>"(?:\\.|[^"\\])*"i?|/(?:\\.|[^/\\])+/[a-z]*|<[^<>\s]+>)
      | (?P<optional>[?*]|\{\s*0*\s*[,}])
      | (?P<name>[A-Za-z_][\w-]*)
      | (?P<mark>[|()\[\]])
      | (?P<unknown>[:%~&@])""",
    re.VERBOSE | re.MULTILINE,
)

_Rules = dict[str, list[list[str]]]  # each rule's alternatives, as the symbols that they cannot do without


def is_endless(lark: str) -> bool:
    """Whether no text matches a Lark grammar. False where it uses syntax that this does not follow."""
    rules = _read(lark)
    if rules is None or "start" not in rules:
        return False
    # A rule is finite once every rule in one of its alternatives is.
    waiting: dict[str, list[tuple[str, set[str]]]] = defaultdict(list)
    finite = []
    for name, alternatives in rules.items():
        for symbols in alternatives:
            needs = {symbol for symbol in symbols if symbol in rules}
            for symbol in needs:
                waiting[symbol].append((name, needs))
            if not needs:
                finite.append(name)
    for known in finite:  # it grows as we go
        for name, needs in waiting.pop(known, ()):
            needs.discard(known)
            if not needs:
                finite.append(name)
    return "start" not in finite


def _read(lark: str) -> _Rules | None:
    rules: _Rules = {}
    nesting: list[list[list[str]]] = [[[]]]  # the rule being read, then its open groups
    at = 0
    while found := _TOKEN.search(lark, at):
        at, kind, text, symbols = found.end(), found.lastgroup, found[0], nesting[-1][-1]
        if kind == "unknown":
            return None
        if kind == "head":
            nesting = [rules.setdefault(found["defined"], [[]])]
        elif kind == "opaque":
            try:
                at = json.JSONDecoder().raw_decode(lark, at)[1]
            except ValueError:
                return None
            symbols.append("")
        elif kind in ("literal", "name"):
            symbols.append(text if kind == "name" else "")
        elif kind == "optional" and symbols:
            symbols[-1] = ""
        elif text == "|":
            nesting[-1].append([])
        elif text in ("(", "["):
            symbols.append(f"({at}" if text == "(" else "")
            nesting.append(rules.setdefault(f"({at}", [[]]))
        elif text in (")", "]") and len(nesting) > 1:
            nesting.pop()
    return rules


def is_endless_schema(schema: Mapping[str, Any]) -> bool:
    """Whether no finite value matches. What this cannot follow is left for llguidance to judge."""
    return not _Finiteness(schema).holds()


class _Finiteness:
    """Finds whether a schema's recursion has a way out."""

    _MAX_ROUNDS = 16

    def __init__(self, root: Mapping[str, Any]) -> None:
        self._root = root
        # Subschemas, by identity. Each is entered once a round, however many ways lead to it.
        self._finite: set[int] = set()
        self._entered: set[int] = set()

    def holds(self) -> bool:
        """A subschema counts as endless until it is shown finite, which may then show others to be."""
        for _ in range(self._MAX_ROUNDS):
            known, self._entered = len(self._finite), set()
            if self._check(self._root):
                return True
            if len(self._finite) == known:
                return False
        return True

    def _check(self, schema: Any) -> bool:
        if not isinstance(schema, Mapping):
            return True
        if id(schema) not in self._finite and id(schema) not in self._entered:
            self._entered.add(id(schema))
            if self._has_own_base(schema) or self._has_way_out(schema):
                self._finite.add(id(schema))
        return id(schema) in self._finite

    def _has_own_base(self, schema: Mapping[str, Any]) -> bool:
        """Then the references inside it do not start from our root."""
        base = schema.get("$id", schema.get("id"))
        return schema is not self._root and isinstance(base, str) and not base.startswith("#")

    def _has_way_out(self, schema: Mapping[str, Any]) -> bool:
        if isinstance(reference := schema.get("$ref"), str) and not self._check(self._resolve(reference)):
            return False
        if not all(map(self._check, listed(schema.get("allOf")))):
            return False
        for keyword in ("anyOf", "oneOf"):
            if (options := listed(schema.get(keyword))) and not any(map(self._check, options)):
                return False
        kinds = set(map(str, listed(schema.get("type")) or [schema.get("type")]))
        return any(all(map(self._check, _needed_parts(schema, kind))) for kind in kinds)

    def _resolve(self, reference: str) -> Any:
        try:
            *passed, target = follow(self._root, reference)
        except SchemaError:
            return None
        return None if any(isinstance(p, Mapping) and self._has_own_base(p) for p in passed) else target


def _needed_parts(schema: Mapping[str, Any], kind: object) -> list[Any]:
    """The subschemas that every value of this type must have a value of."""
    properties, least = schema.get("properties"), schema.get("minItems")
    if kind == "object" and isinstance(properties, Mapping):
        return [properties.get(name) for name in listed(schema.get("required")) if isinstance(name, str)]
    if kind == "array" and isinstance(least, int) and least > 0:
        return [*listed(schema.get("prefixItems")), schema.get("items")][:least]
    return []
