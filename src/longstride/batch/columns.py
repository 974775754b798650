"""Lays out a job's results as rows: the input's columns, the answer or its fields, and how it ended."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

from longstride.batch import records
from longstride.protocols.fields import Json

FieldPath: TypeAlias = tuple[str, ...]  # the keys that lead to a value in an answer

_MAX_DEPTH = 4
_CUT_SHORT = "The answer was cut short by the token limit."


class AnswerColumns:
    """The columns that follow the input's own, and never take the name of one of those."""

    def __init__(self, schema: Json | None, taken: Sequence[str]) -> None:
        self._has_schema = schema is not None
        self._paths: list[FieldPath] = list(_paths([schema], schema, ())) if schema else [()]
        self.names: list[str] = []
        used = {name.casefold() for name in taken}
        for name in (*(".".join(path) or "answer" for path in self._paths), "finish_reason", "error"):
            while name.casefold() in used:
                name += "_out"
            used.add(name.casefold())
            self.names.append(name)

    def values(self, record: Json) -> list[Any]:
        nothing = [None] * len(self._paths)
        if record["error"]:
            return [*nothing, "error", record["error"]["message"]]
        answer, reason = records.answer_of(record)
        if not self._has_schema:
            return [answer, reason, None]
        if reason == "length":  # even if it parses, as the start of a number does
            return [*nothing, reason, _CUT_SHORT]
        with suppress(ValueError, TypeError, RecursionError):
            value = json.loads(answer)
            values = [_at(value, path) for path in self._paths]
            if value in ({}, None) or values != nothing or _has_a_field(value, self._paths):
                return [*values, reason, None]
        return [*nothing, reason, f"The answer does not have the schema's fields: {answer}"]


def _has_a_field(value: object, paths: list[FieldPath]) -> bool:
    return isinstance(value, dict) and any(path and path[0] in value for path in paths)


def _at(value: object, path: Iterable[str]) -> object:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _paths(schemas: list[Any], root: Json, path: FieldPath, above: Sequence[int] = ()) -> Iterator[FieldPath]:
    """Yields a path for each field. What is always an object or null is opened, unless it holds itself."""
    forms = [form for schema in schemas for form in _forms(schema, root) if form.get("type") != "null"]
    fields: dict[str, list[Any]] = {}
    if len(path) < _MAX_DEPTH and all(form.get("properties") and id(form) not in above for form in forms):
        for form in forms:
            for name, inner in form["properties"].items():
                fields.setdefault(name, []).append(inner)
    if not fields:
        yield path
    for name, inners in fields.items():
        yield from _paths(inners, root, (*path, name), (*above, *map(id, forms)))


def _forms(schema: Any, root: Json, followed: tuple[str, ...] = ()) -> list[Mapping[str, Any]]:
    """Returns the plain schemas that one is made of. An empty one stands for a value of any kind."""
    if not isinstance(schema, dict) or not isinstance(schema.get("properties", {}), dict):
        return [{}]
    parts = [
        part
        for key in ("anyOf", "oneOf", "allOf")
        if isinstance(schema.get(key), list)
        for part in schema[key]
    ]
    if isinstance(target := schema.get("$ref"), str) and target not in followed:
        keys = (key.replace("~1", "/").replace("~0", "~") for key in target.split("/")[1:])
        parts, followed = [_at(root, keys), *parts], (*followed, target)
    forms = [form for part in parts for form in _forms(part, root, followed)]
    if "properties" in schema:  # the parts can then only add fields
        return [schema, *(form for form in forms if "properties" in form)]
    return forms or [schema]
