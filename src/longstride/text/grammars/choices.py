"""Multiplies out a schema's $ref, allOf, anyOf, oneOf, enum and type into a flat list of choices."""

import json
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

from longstride.text.grammars.keywords import TYPES, Keywords
from longstride.text.grammars.references import Part
from longstride.text.schemas import SchemaError

# Unions multiply, so a short schema can ask for any amount of work.
_MAX_CHOICES = 2000
_MAX_STEPS = 600_000
_MAX_SECONDS = 2  # of processor time, since a step with a regex can be slow
_SCALAR_TYPES = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string"}


class Rivals(NamedTuple):
    """Schemas that a value must not match: a `not`, or the branches of a `oneOf` but the one it takes."""

    keyword: Part
    taken: Part | None = None

    def parts(self) -> list[Part]:
        return [p for p in self.keyword.inside() if p is not self.taken] if self.taken else [self.keyword]


class Choice(NamedTuple):
    """One way through the unions. Its values fit the remaining keywords of all of `parts`."""

    parts: tuple[Part, ...] = ()
    types: frozenset[str] = frozenset(TYPES)  # with "number" there is always "integer"
    values: dict[str, Any] | None = None  # the only scalars allowed, by their JSON
    rivals: tuple[Rivals, ...] = ()
    hints: tuple[Part, ...] = ()  # schemas that do not bind here, but whose properties an object may have


class Choices:
    def __init__(self, keywords: Keywords) -> None:
        self._keywords = keywords
        self._known: dict[Part, list[Choice]] = {}
        self._open: set[Part] = set()  # being worked out
        self._steps = 0
        self._deadline = time.thread_time() + _MAX_SECONDS

    def of(self, parts: Iterable[Part], start: Choice | None = None) -> list[Choice]:
        """The choices for a value that fits all of `parts`, and `start` too."""
        choices = [start or Choice()]
        for part in parts:
            if part not in self._known:
                self._open.add(part)
                self._known[part] = self._expand(part)
                self._open.remove(part)
            choices = self._both(choices, self._known[part])
        return choices

    def spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MAX_STEPS or (steps > 1 and time.thread_time() > self._deadline):
            raise SchemaError("it is too large", "grammar_too_complex")

    def _expand(self, part: Part) -> list[Choice]:
        keywords = self._keywords
        if not isinstance(part.value, dict):
            if not isinstance(part.value, bool):
                keywords.cannot(part.path, "is not a schema")
            return [] if part.value is False else [Choice()]
        keywords.check_supported([part], None)
        choices = [self._own(part)]
        for keyword in part.value:  # in the schema's order, which becomes the order of an object's keys
            if keyword in ("const", "enum", "$ref", "allOf", "anyOf", "oneOf", "not") and (
                found := keywords.get(part, keyword)
            ):
                more = self._applied(part, keyword, found)
                is_early = "properties" in part.value and _precedes(keyword, "properties", part.value)
                choices = self._both(more, choices) if is_early else self._both(choices, more)
        return choices

    def _own(self, part: Part) -> Choice:
        types = set(TYPES)
        if found := self._keywords.get(part, "type"):
            types = set(found.value if isinstance(found.value, list) else [found.value])
        hints = self._keywords.each([part], "then") + self._keywords.each([part], "else")
        for keyword in ("dependentSchemas", "dependencies", *(["anyOf"] * ("properties" in part.value))):
            if found := self._keywords.get(part, keyword):
                hints += [inner for inner in found.inside() if inner.keywords]
        whole = {"integer"} if "number" in types else set()
        return Choice((part,), frozenset(types | whole), hints=tuple(hints))

    def _applied(self, part: Part, keyword: str, found: Part) -> list[Choice]:
        match keyword:
            case "const" | "enum":
                return self._exactly([found] if keyword == "const" else found.inside())
            case "allOf":
                return self.of(found.inside())
            case "anyOf":
                return [choice for branch in found.inside() for choice in self.of([branch])]
            case "oneOf":
                starts = {branch: Choice(rivals=(Rivals(found, branch),)) for branch in found.inside()}
                return [choice for branch, start in starts.items() for choice in self.of([branch], start)]
            case "not":
                return [] if found.value in (True, {}) else [Choice(rivals=(Rivals(found),))]
        if (target := part.follow(found.value)) is None:
            self._keywords.cannot(found.path, f"leads to {found.value[:100]!r}, which is not in the schema")
        elif target in self._open:
            self._keywords.cannot(found.path, "leads back to itself without end")
        else:
            return self.of([target])
        return [Choice()]

    def _exactly(self, constants: list[Part]) -> list[Choice]:
        scalars, choices = {}, []
        for constant in constants:
            value = constant.value
            if isinstance(value, dict | list):
                choices += self.of([Part(_schema_of(value), constant, "const")])
            elif not isinstance(value, float) or abs(value) < float("inf"):
                value = int(value) if isinstance(value, float) and value.is_integer() else value
                scalars[json.dumps(value)] = value
        types = {type_of(value) for value in scalars.values()}
        return [Choice(types=frozenset(types), values=scalars), *choices] if scalars else choices

    def _both(self, first: list[Choice], second: list[Choice]) -> list[Choice]:
        self.spend(len(first) * len(second))
        choices = [choice for a in first for b in second if (choice := _meet(a, b))]
        if len(choices) > _MAX_CHOICES:
            reason = f"it is too large: its unions give a value more than {_MAX_CHOICES} forms"
            raise SchemaError(reason, "grammar_too_complex")
        return choices


def type_of(scalar: object) -> str:
    return next(name for kind, name in _SCALAR_TYPES.items() if isinstance(scalar, kind))


def _meet(first: Choice, second: Choice) -> Choice | None:
    values = first.values if second.values is None else second.values
    if first.values is not None and second.values is not None:
        values = {key: value for key, value in first.values.items() if key in second.values}
    if values == {} or not (types := first.types & second.types):
        return None
    parts = tuple(dict.fromkeys(first.parts + second.parts))
    return Choice(parts, types, values, first.rivals + second.rivals, first.hints + second.hints)


def _precedes(first: str, second: str, schema: dict[str, Any]) -> bool:
    return next(key for key in schema if key in (first, second)) == first


def _schema_of(value: dict[str, Any] | list[Any]) -> dict[str, Any]:
    if isinstance(value, list):
        items = [{"const": item} for item in value]
        return {"type": "array", "prefixItems": items, "minItems": len(value), "maxItems": len(value)}
    members = {key: {"const": item} for key, item in value.items()}
    return {"type": "object", "properties": members, "required": [*value], "additionalProperties": False}
