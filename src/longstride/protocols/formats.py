"""A response format, in each of the shapes that clients send it in."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from longstride.protocols.fields import Fields, Json

ANY_OBJECT = {"type": "object"}
_WRAPPER_KEYS = {"name", "description", "strict", "schema"}
_OPENING_KEYWORDS = {"type", "properties", "items", "enum", "const", "$ref", "allOf", "anyOf", "oneOf"}


class ResponseFormat(Fields):
    """Chat completions wraps the schema with a name. Responses, Messages and llama.cpp put it by the type."""

    type: Literal["text", "json_object", "json_schema"]
    definition: Json | None = Field(None, alias="schema")  # pydantic has the name for a method
    json_schema: Json | None = None

    @model_validator(mode="after")
    def _has_schema(self) -> Self:
        if self.type == "json_schema" and self.json_schema is None and self.definition is None:
            raise ValueError("should have a json_schema or a schema")
        unwrapped(self.json_schema)  # so that a bad wrapper is refused with the name of its field
        return self

    def constraint(self) -> object:
        """The schema for SamplingParams to check, or None for plain text."""
        given = unwrapped(self.json_schema or {})
        schema = next((each for each in (given, self.definition) if each not in (None, {})), None)
        return schema if schema is not None or self.type == "text" else self._any()

    def _any(self) -> Json:
        is_empty = self.type == "json_schema" and {} in (
            self.definition,
            (self.json_schema or {}).get("schema"),
        )
        return {} if is_empty else ANY_OBJECT


def unwrapped(given: object) -> object:
    """The schema in OpenAI's wrapper. Clients also put it in the wrapper's place."""
    if given == "json":  # Ollama's
        return ANY_OBJECT
    if isinstance(given, dict) and given and ("schema" in given or given.keys() <= _WRAPPER_KEYS):
        return given.get("schema")
    if isinstance(given, dict) and "name" in given and _OPENING_KEYWORDS.isdisjoint(given):
        raise ValueError("should have its schema under the key 'schema'")  # or any answer would pass
    return given


def _as_schema(given: object) -> object:
    """A wrapper with no schema still asks for JSON, as it does in a response format."""
    return ANY_OBJECT if (schema := unwrapped(given)) is None else schema


Schema = Annotated[object, BeforeValidator(_as_schema)]
