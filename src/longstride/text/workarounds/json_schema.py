"""Readies the schema of a string or a number for llguidance, and asks what it makes of one.

These small questions are asked in our own process: llguidance bounds the depth of a regex and the work on it.
"""

import json
import math
import sys
from enum import Enum, auto
from functools import cache, lru_cache

from llguidance import LLMatcher, LLTokenizer

from longstride.text.schemas import Schema, map_schemas

# These are enforced. Any other format is an annotation, as the standard says, and llguidance would refuse it.
FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_MAX_SCHEMA_CHARACTERS = 20_000

# llguidance reads every number as a double. Large bounds move inwards, so that rounding lets nothing past.
_EXACT, _HUGE = 2**53, sys.float_info.max
_INWARDS = {
    "minimum": math.inf,
    "exclusiveMinimum": math.inf,
    "maximum": -math.inf,
    "exclusiveMaximum": -math.inf,
}


class Verdict(Enum):
    ENFORCED = auto()
    EMPTY = auto()  # no value fits
    REFUSED = auto()


def for_llguidance(schema: Schema) -> Schema:
    """`schema` with its bounds mended, and with no whitespace allowed around its value."""
    return {**map_schemas(schema, _with_safe_bounds), "x-guidance": {"whitespace_flexible": False}}


def judge(schema: Schema) -> Verdict:
    text = json.dumps(for_llguidance(schema))
    return _judge(text) if len(text) <= _MAX_SCHEMA_CHARACTERS else Verdict.REFUSED


def finds(pattern: str, text: str) -> bool:
    """Whether a schema's pattern is found in `text`. Python's `re` has another syntax, and no time limit."""
    schema = json.dumps(for_llguidance({"type": "string", "pattern": pattern}))
    return matches(f"%json {schema}", json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f"))


def matches(expression: str, text: str) -> bool:
    """Whether an expression of Lark matches all of `text`."""
    tokens = [*text.encode(errors="replace"), _bytes().eos_token]
    return _matcher(expression).deep_copy().validate_tokens(tokens) == len(tokens)


@lru_cache(1024)
def _judge(schema: str) -> Verdict:
    if not (error := LLMatcher.validate_grammar(f"start: %json {schema}")):
        return Verdict.ENFORCED
    return Verdict.EMPTY if "JSON schema: Unsatisfiable schema" in error[:80] else Verdict.REFUSED


@lru_cache(64)
def _matcher(expression: str) -> LLMatcher:
    return LLMatcher(_bytes(), f"start: {expression}", log_level=0)


@cache
def _bytes() -> LLTokenizer:
    return LLTokenizer("byte")


def _with_safe_bounds(schema: Schema) -> Schema:
    for key, value in schema.items():
        if key in _INWARDS and _EXACT < abs(value) < _HUGE:
            bound = math.nextafter(value, _INWARDS[key])
            schema[key] = int(bound) if abs(bound) < 2**63 else bound  # it parses long floats inexactly
    return schema
