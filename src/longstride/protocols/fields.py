"""Checks a body's fields, and words what is wrong with them in one sentence that names the field."""

import reprlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any, ClassVar, Literal, Self, TypeAlias, TypeVar, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationError,
    model_validator,
)
from pydantic_core import ErrorDetails, PydanticCustomError

from longstride.errors import FieldError, RequestError

Json: TypeAlias = dict[str, Any]
Unsupported: TypeAlias = Mapping[str, tuple[object, ...]]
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

    unsupported: ClassVar[Unsupported] = {}
    """Fields that would change the answer and that we lack, each with the values that ask for nothing."""

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, data: object) -> object:
        if not isinstance(data, dict):
            raise ValueError("should be an object")
        for name, harmless in cls.unsupported.items():
            if data.get(name) is not None and data[name] not in harmless:
                raise PydanticCustomError("unsupported", "", {"name": name})
        return {name: value for name, value in data.items() if value is not None}


def by_type(*models: type[Fields], words: tuple[str, ...] = ()) -> PlainValidator:
    """For one of `words`, or the model that an object's `type` names. Without a type it is the first.

    pydantic's own tagged unions would put the tag in an error's path.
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
        context = {"expected": " or ".join(map(repr, known))}
        raise ValidationError.from_exception_data(
            "", [{"type": "literal_error", "loc": ("type",), "input": kind, "ctx": context}]
        )

    return PlainValidator(choose)


class TextPart(Fields):
    type: Literal["text"]
    text: str


Content = Annotated[Items[TextPart], string_as(lambda text: {"type": "text", "text": text})]


class Body(Fields):
    spelling: ClassVar[Mapping[str, str]] = {}
    """This protocol's names for the fields that the session's errors name."""

    @classmethod
    def read(cls, data: Json) -> Self:
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            raise _worded(error.errors(include_url=False)[0]) from None

    def field_names(self) -> Mapping[str, str]:
        return self.spelling

    @contextmanager
    def blaming(self) -> Iterator[None]:
        """Makes the session's errors name their fields as this body did."""
        try:
            yield
        except RequestError as error:
            name = self.field_names().get(error.param or "")
            raise error.renamed(name) if name else error from None


def _worded(details: ErrorDetails) -> RequestError:
    kind, context = details["type"], details.get("ctx", {})
    steps = (*details["loc"], context["name"]) if kind == "unsupported" else details["loc"]
    field = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps).removeprefix(".")
    given = reprlib.repr(details["input"])
    match kind:
        case "unsupported":
            return FieldError("", field, " is not supported.", "unsupported_parameter")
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
