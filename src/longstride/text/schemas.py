"""Readies a JSON Schema for llguidance."""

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

# These are enforced. Any other format is an annotation, as the standard says.
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_DATA_KEYWORDS = ("const", "enum", "default", "examples")
_NAMING_KEYWORDS = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")


def for_llguidance(schema: Mapping[str, Any], param: str = "tools") -> dict[str, Any]:
    """`schema` with our layout, in place of any options of its own. Errors blame `param`."""
    try:
        if not _Finiteness(schema).holds():
            raise RequestError(
                f"Cannot enforce {param}: its $ref recurses without end, so no finite value matches it.",
                param,
            )
        return {**_without_other_formats(schema), "x-guidance": _LAYOUT}
    except RecursionError:
        raise RequestError(
            f"Cannot enforce {param}: its nesting or its chain of $ref is too deep.", param
        ) from None


def _without_other_formats(schema: Any) -> Any:
    if isinstance(schema, list):
        return [_without_other_formats(item) for item in schema]
    if not isinstance(schema, Mapping):
        return schema
    kept = {}
    for key, value in schema.items():
        if key in _NAMING_KEYWORDS and isinstance(value, Mapping):
            kept[key] = {name: _without_other_formats(item) for name, item in value.items()}
        elif key != "format" or not isinstance(value, str) or value in _FORMATS:
            kept[key] = value if key in _DATA_KEYWORDS else _without_other_formats(value)
    return kept


class _Finiteness:
    """Whether a schema's recursion has a way out. llguidance accepts one with none, and never lets go.

    What this cannot follow counts as finite, and is left for llguidance to judge.
    """

    _MOST_ROUNDS = 16

    def __init__(self, root: Mapping[str, Any]) -> None:
        self._root = root
        self._finite: set[str] = set()
        self._entered: set[str] = set()

    def holds(self) -> bool:
        """A reference counts as endless until it is shown finite, which may then show others to be."""
        for _ in range(self._MOST_ROUNDS):
            known, self._entered = len(self._finite), set()
            if self._check(self._root):
                return True
            if len(self._finite) == known:
                return False
        return True

    def _check(self, schema: Any) -> bool:
        if not isinstance(schema, Mapping):
            return True
        if isinstance(reference := schema.get("$ref"), str) and not self._follow(reference):
            return False
        if not all(map(self._check, _listed(schema.get("allOf")))):
            return False
        for keyword in ("anyOf", "oneOf"):
            if (options := _listed(schema.get(keyword))) and not any(map(self._check, options)):
                return False
        kinds = _listed(schema.get("type")) or [schema.get("type")]
        return any(all(map(self._check, _needed_parts(schema, kind))) for kind in kinds)

    def _follow(self, reference: str) -> bool:
        if reference not in self._finite and reference not in self._entered:
            self._entered.add(reference)
            if self._check(self._resolve(reference)):
                self._finite.add(reference)
        return reference in self._finite

    def _resolve(self, reference: str) -> Any:
        start, *steps = unquote(reference).split("/")
        target: Any = self._root if start == "#" else None
        for step in steps:
            target = (
                target.get(step.replace("~1", "/").replace("~0", "~"))
                if isinstance(target, Mapping)
                else None
            )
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
