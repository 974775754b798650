"""Checks a body's fields, and words what is wrong with them in one sentence that names the field."""

import reprlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any, ClassVar, Self, TypeAlias, TypeVar, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    PrivateAttr,
    ValidationError,
    model_validator,
)
from pydantic_core import ErrorDetails

from longstride.errors import FieldError, RequestError
from longstride.protocols.spellings import respell

Json: TypeAlias = dict[str, Any]
T = TypeVar("T")

# Without fail_fast, a million wrong items would make a million errors.
Items = Annotated[list[T], Field(fail_fast=True)]


def string_as(wrap: Callable[[str], object]) -> BeforeValidator:
    """For a list that may be given as one string instead. A union would report an error for each arm."""

    def convert(value: object) -> object:
        if not isinstance(value, str | list):
            raise ValueError("should be a string or a list")
        return [wrap(value)] if isinstance(value, str) else value

    return BeforeValidator(convert)


class Fields(BaseModel):
    """A JSON object. Types are strict, null means absent, and unknown fields are ignored."""

    model_config = ConfigDict(strict=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: object) -> object:
        if not isinstance(data, dict):
            raise ValueError("should be an object")
        return {name: value for name, value in data.items() if value is not None}


def by_type(
    *models: type[Fields], words: tuple[str, ...] = (), other: type[Fields] | None = None
) -> PlainValidator:
    """For one of `words`, or the model that an object's `type` names. Without a type it is the first.

    `other` takes the unknown types. pydantic's own tagged unions would put the tag in an error's path.
    """
    known = {kind: model for model in models for kind in get_args(model.model_fields["type"].annotation)}

    def choose(value: object) -> object:
        if words and not isinstance(value, dict):
            if value not in words:
                raise ValueError(f"should be {', '.join(map(repr, words))} or an object")
            return value
        kind = value.get("type") if isinstance(value, dict) else None
        if kind is None or (isinstance(kind, str) and kind in known):
            return known.get(kind, models[0]).model_validate(value)
        if other and isinstance(kind, str):
            return other.model_validate(value)
        context = {"expected": " or ".join(map(repr, known))}
        raise ValidationError.from_exception_data(
            "", [{"type": "literal_error", "loc": ("type",), "input": kind, "ctx": context}]
        )

    return PlainValidator(choose)


class Body(Fields):
    spelling: ClassVar[Mapping[str, str]] = {}
    """This protocol's names for the fields that the session's errors name."""

    _given: Json = PrivateAttr()
    _names: Mapping[str, str] = PrivateAttr()

    @classmethod
    def read(cls, given: Json) -> Self:
        data, names = respell(given, cls.model_fields)
        try:
            body = cls.model_validate(data)
        except ValidationError as error:
            raise _worded(error.errors(include_url=False)[0], names) from None
        body._given, body._names = given, names
        return body

    @property
    def as_given(self) -> Json:
        return self._given

    def given_name(self, field: str) -> str:
        return self._names.get(field, field)

    def field_names(self) -> Mapping[str, str]:
        return {**self._names, **self.spelling}

    @contextmanager
    def blaming(self) -> Iterator[None]:
        """Makes the session's errors name their fields as this body did."""
        try:
            yield
        except RequestError as error:
            name = self.field_names().get(error.param or "")
            raise error.renamed(name) if name else error from None


def _worded(details: ErrorDetails, names: Mapping[str, str]) -> RequestError:
    kind, context, (first, *rest) = details["type"], details.get("ctx", {}), details["loc"]
    steps = (names.get(str(first), first), *rest)
    field = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps).removeprefix(".")
    if first == "logit_bias" and rest:  # its keys are the client's own text, which a message always quotes
        field = f"{first}[{reprlib.repr(rest[0])}]"
    given = reprlib.repr(details["input"])
    match kind:
        case "literal_error":
            problem = f"is {given}, but this server supports only {context['expected']}"
        case "missing":
            problem = "is required"
        case "too_short":
            problem = "is empty"
        case "too_long":
            problem = f"has {context['actual_length']} items, but the limit is {context['max_length']}"
        case "string_too_long":
            problem = f"has {len(details['input'])} characters, but the limit is {context['max_length']}"
        case "value_error":
            problem = f"{context['error']}, not {given}"
        case _:
            problem = f"{details['msg'].removeprefix('Input ').removeprefix('String ')}, not {given}"
    return FieldError("", field, f" {problem}.")
