"""Readies a JSON Schema for llguidance."""

import json
import math
import re
import sys
from collections.abc import Mapping
from typing import Any

from longstride.text.schemas import Schema, SchemaError, listed, map_schemas
from longstride.text.workarounds.endless import is_endless_schema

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

# llguidance reads every number as a double. Large bounds move inwards, so that rounding lets nothing past.
_EXACT, _HUGE = 2**53, sys.float_info.max
_INWARDS = {
    "minimum": math.inf,
    "exclusiveMinimum": math.inf,
    "maximum": -math.inf,
    "exclusiveMaximum": -math.inf,
}


def for_llguidance(schema: Mapping[str, Any]) -> Schema:
    """`schema` with our layout in place of any options of its own, and with every part mended."""
    if is_endless_schema(schema):
        raise SchemaError("its $ref recurses without end, so no finite value matches it")
    has_open_object = False

    def mend(part: Schema) -> Schema:
        nonlocal has_open_object
        if part.get("properties") or part.get("patternProperties"):
            has_open_object |= part.get("additionalProperties") is not False
        return _mended(part)

    kept = map_schemas(schema, mend)
    is_risky = has_open_object and not _CONTROL_CHARACTER.search(json.dumps(kept))
    return {**kept, "x-guidance": _LAYOUT | (_SHORT_ESCAPES if is_risky else {})}


def without_idle_keywords(schema: Schema) -> Schema:
    """Drops keywords that rule nothing out. Schema generators write them, and llguidance refuses them."""
    idle = {
        "format": isinstance(schema.get("format"), str) and schema["format"] not in _FORMATS,
        "propertyNames": schema.get("propertyNames") in (True, {}, {"type": "string"}),
        "uniqueItems": schema.get("uniqueItems") is False,
    }
    return {key: value for key, value in schema.items() if not idle.get(key)}


def _mended(schema: Schema) -> Schema:
    """Mends or refuses what llguidance would enforce wrongly."""
    for key, value in schema.items():
        if key in ("const", "enum") and _holds_inexact_integer(value):
            raise SchemaError(f"its {key} holds an integer beyond 2^53")
        if key in _INWARDS and isinstance(value, int | float) and _EXACT < abs(value) < _HUGE:
            bound = math.nextafter(value, _INWARDS[key])
            schema[key] = int(bound) if abs(bound) < 2**63 else bound  # it parses long floats inexactly
    least = schema.get("minProperties")
    if isinstance(least, int | float) and least > len(listed(schema.get("required"))) + 1:
        raise SchemaError("minProperties could be met by repeating a key. Name the keys in required")
    return without_idle_keywords(schema)


def _holds_inexact_integer(value: object) -> bool:
    if isinstance(value, list | Mapping):
        return any(map(_holds_inexact_integer, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, int) and abs(value) > _EXACT
