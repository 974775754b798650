"""Readies a JSON Schema for llguidance."""

import json
import math
import re
import sys
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from longstride.errors import RequestError

# One fixed layout. A model then cannot spend its tokens on whitespace, and all punctuation between two
# values is forced, which makes it free to draft. Nothing may be approximated: an answer must validate.
_LAYOUT = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "coerce_one_of": False,
    "lenient": False,
}

# llguidance lets an unlisted key spell a listed one with \u, and then holds its value to nothing.
_SHORT_ESCAPES = {"json_allowed_escapes": 'nrbtf\\"'}
_CONTROL_CHARACTER = re.compile(r"\\(?:u00|x)(?:[01]|7f)", re.IGNORECASE)  # which only \u can write

# These are enforced. Any other format is an annotation, as the standard says.
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_DATA_KEYWORDS = ("const", "enum", "default", "examples")
_NAMING_KEYWORDS = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")

# llguidance reads every number as a double. Large bounds move inwards, so that rounding lets nothing past.
_EXACT, _HUGE = 2**53, sys.float_info.max
_INWARDS = {
    "minimum": math.inf,
    "exclusiveMinimum": math.inf,
    "maximum": -math.inf,
    "exclusiveMaximum": -math.inf,
}


def for_llguidance(schema: Mapping[str, Any], param: str = "tools") -> dict[str, Any]:
    """`schema` with our layout, in place of any options of its own. Errors blame `param`."""
    try:
        if not _Finiteness(schema).holds():
            raise RequestError(
                f"Cannot enforce {param}: its $ref recurses without end, so no finite value matches it.",
                param,
            )
        kept = _enforceable(schema, param)
        if _has_open_object(kept) and not _CONTROL_CHARACTER.search(json.dumps(kept)):
            return {**kept, "x-guidance": _LAYOUT | _SHORT_ESCAPES}
        return {**kept, "x-guidance": _LAYOUT}
    except RecursionError:
        raise RequestError(
            f"Cannot enforce {param}: its nesting or its chain of $ref is too deep.", param
        ) from None


def _enforceable(schema: Any, param: str) -> Any:
    """Drops formats that are annotations, and mends or refuses what llguidance would enforce wrongly."""
    if isinstance(schema, list):
        return [_enforceable(item, param) for item in schema]
    if not isinstance(schema, Mapping):
        return schema
    kept: dict[str, Any] = {}
    for key, value in schema.items():
        if key in _NAMING_KEYWORDS and isinstance(value, Mapping):
            kept[key] = {name: _enforceable(item, param) for name, item in value.items()}
        elif key in ("const", "enum") and _holds_inexact_integer(value):
            raise RequestError(f"Cannot enforce {param}: its {key} holds an integer beyond 2^53.", param)
        elif key in _INWARDS and isinstance(value, int | float) and _EXACT < abs(value) < _HUGE:
            bound = math.nextafter(value, _INWARDS[key])
            kept[key] = int(bound) if abs(bound) < 2**63 else bound  # it parses long floats inexactly
        elif key != "format" or not isinstance(value, str) or value in _FORMATS:
            kept[key] = value if key in _DATA_KEYWORDS else _enforceable(value, param)
    least = schema.get("minProperties")
    if isinstance(least, int | float) and least > len(_listed(schema.get("required"))) + 1:
        raise RequestError(
            f"Cannot enforce {param}: minProperties could be met by repeating a key. "
            "Name the keys in required.",
            param,
        )
    return kept


def _has_open_object(schema: object) -> bool:
    """Whether any part names some keys, and allows others beside them."""
    if not isinstance(schema, Mapping):
        return any(map(_has_open_object, _listed(schema)))
    names_keys = schema.get("properties") or schema.get("patternProperties")
    if names_keys and schema.get("additionalProperties") is not False:
        return True
    return any(map(_has_open_object, schema.values()))


def _holds_inexact_integer(value: object) -> bool:
    if isinstance(value, list | Mapping):
        return any(map(_holds_inexact_integer, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, int) and abs(value) > _EXACT


class _Finiteness:
    """Whether a schema's recursion has a way out. llguidance accepts one with none, and never lets go.

    What this cannot follow counts as finite, and is left for llguidance to judge.
    """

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
        if not all(map(self._check, _listed(schema.get("allOf")))):
            return False
        for keyword in ("anyOf", "oneOf"):
            if (options := _listed(schema.get(keyword))) and not any(map(self._check, options)):
                return False
        kinds = set(map(str, _listed(schema.get("type")) or [schema.get("type")]))
        return any(all(map(self._check, _needed_parts(schema, kind))) for kind in kinds)

    def _resolve(self, reference: str) -> Any:
        start, *steps = unquote(reference).split("/")
        target: Any = self._root if start == "#" else None
        for step in steps:
            if not isinstance(target, Mapping) or self._has_own_base(target):
                return None
            target = target.get(step.replace("~1", "/").replace("~0", "~"))
        return target


def _needed_parts(schema: Mapping[str, Any], kind: object) -> list[Any]:
    """The subschemas that every value of this type must have a value of."""
    properties, least = schema.get("properties"), schema.get("minItems")
    if kind == "object" and isinstance(properties, Mapping):
        return [properties.get(name) for name in _listed(schema.get("required")) if isinstance(name, str)]
    if kind == "array" and isinstance(least, int) and least > 0:
        return [*_listed(schema.get("prefixItems")), schema.get("items")][:least]
    return []


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else []
