"""Walks JSON Schemas, and says why one cannot be enforced."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from longstride.errors import FieldError

Schema = dict[str, Any]

_DATA_KEYWORDS = ("const", "enum", "default", "examples")
_NAMING_KEYWORDS = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")


class SchemaError(Exception):
    """Why a schema cannot be enforced, as a clause. `enforcing` makes a sentence of it."""

    def __init__(self, reason: str, code: str | None = None) -> None:
        super().__init__(reason)
        self.code = code


def refusal(param: str, reason: object, tool: str | None = None, code: str | None = None) -> FieldError:
    """The error for a constraint that cannot be enforced."""
    where = "" if tool is None else f" in tool {tool!r},"
    return FieldError("Cannot enforce ", param, f":{where} {reason}.", code)


@contextmanager
def enforcing(param: str, tool: str | None = None) -> Iterator[None]:
    """Reports whatever is wrong with a schema as an error that names its field, and its tool if any."""
    try:
        yield
    except SchemaError as error:
        raise refusal(param, error, tool, error.code) from None
    except RecursionError:
        raise refusal(param, "its nesting or its chain of $ref is too deep", tool) from None


def map_schemas(schema: Any, change: Callable[[Schema], Schema]) -> Any:
    """A copy with every subschema changed. Data, such as a default or a property's name, is left alone."""
    if isinstance(schema, list):
        return [map_schemas(part, change) for part in schema]
    if not isinstance(schema, Mapping):
        return schema
    copy = dict(schema)
    for key, value in schema.items():
        if key in _NAMING_KEYWORDS and isinstance(value, Mapping):
            copy[key] = {name: map_schemas(part, change) for name, part in value.items()}
        elif key not in _DATA_KEYWORDS:
            copy[key] = map_schemas(value, change)
    return change(copy)
