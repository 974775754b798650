"""Reads a schema's keywords, and refuses or passes over those that cannot be enforced."""

import math
from collections.abc import Callable, Iterable
from typing import Any

from longstride.text.grammars.references import Part
from longstride.text.schemas import SchemaError

TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
_LONGEST = 2**31 - 2  # no answer is as long, so a larger maximum says nothing

# For each type, the keywords that no grammar here enforces. None stands for every type.
_UNSUPPORTED = {
    None: ("if", "$dynamicRef", "$recursiveRef"),
    "array": ("contains", "unevaluatedItems"),
    "object": ("propertyNames", "dependencies", "dependentRequired", "dependentSchemas",
               "unevaluatedProperties"),
}  # fmt: skip
_IDLE: dict[str, tuple[object, ...]] = {  # values with which they rule nothing out
    "propertyNames": (True, {}, {"type": "string"}),
    "unevaluatedItems": (True, {}),
    "unevaluatedProperties": (True, {}),
    "dependencies": ({},),
}


def _is_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def _is_count(value: Any) -> bool:
    return _is_number(value) and value >= 0 and value == int(value)


def _is(*types: type) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, types)


_FORMS: dict[tuple[str, ...], tuple[str, Callable[[Any], bool]]] = {
    ("type",): ("a JSON type", lambda v: all(t in TYPES for t in (v if isinstance(v, list) else [v]))),
    ("enum", "allOf", "anyOf", "oneOf", "prefixItems"): ("a list", _is(list)),
    ("properties", "patternProperties"): ("an object", _is(dict)),
    ("required",): ("a list of keys", lambda v: isinstance(v, list) and all(map(_is(str), v))),
    ("$ref", "pattern", "format"): ("a string", _is(str)),
    ("minimum", "maximum"): ("a number", _is_number),
    ("exclusiveMinimum", "exclusiveMaximum"): ("a number", lambda v: _is_number(v) or isinstance(v, bool)),
    ("multipleOf",): ("a number above 0", lambda v: _is_number(v) and v > 0),
    ("minLength", "minItems", "minProperties"): ("a count", lambda v: _is_count(v) and v <= _LONGEST),
    ("maxLength", "maxItems", "maxProperties"): ("a count", _is_count),
}
_FORM_OF = {keyword: form for keywords, form in _FORMS.items() for keyword in keywords}


class Keywords:
    """Gives the keywords of a schema's parts. Unless `strict`, one that cannot be enforced is not there."""

    def __init__(self, strict: bool) -> None:
        self.strict = strict

    def cannot(self, path: str, reason: str) -> None:
        """Refuses the keyword at `path` if strict. Otherwise the caller goes on without it."""
        if self.strict:
            where, _, keyword = path.rpartition("/")
            raise SchemaError(f"{keyword!r} at {_short(where)} {reason}")

    def get(self, part: Part, keyword: str) -> Part | None:
        """The keyword's value, if it is there and well formed."""
        if keyword not in part.keywords:
            return None
        found = part.at(keyword)
        if keyword in _FORM_OF and not _FORM_OF[keyword][1](found.value):
            self.cannot(found.path, f"must be {_FORM_OF[keyword][0]}, not {_short(repr(found.value))}")
            return None
        return found

    def each(self, parts: Iterable[Part], keyword: str) -> list[Part]:
        return [found for part in parts if (found := self.get(part, keyword))]

    def counts(self, parts: Iterable[Part], unit: str) -> tuple[int, int | None]:
        """The least and most of `unit`, which is Length, Items or Properties."""
        least = max((int(found.value) for found in self.each(parts, f"min{unit}")), default=0)
        most = min((int(found.value) for found in self.each(parts, f"max{unit}")), default=_LONGEST)
        return least, most if most < _LONGEST else None

    def check_supported(self, parts: Iterable[Part], kind: str | None) -> None:
        for keyword in _UNSUPPORTED[kind]:
            for found in self.each(parts, keyword):
                if found.value not in _IDLE.get(keyword, ()):
                    self.cannot(found.path, "is not supported")


def _short(text: str) -> str:
    return text if len(text) <= 160 else f"{text[:60]}...{text[-90:]}"
