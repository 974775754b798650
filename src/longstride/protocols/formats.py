"""The ways to constrain an answer, each reduced to a parameter of SamplingParams."""

from typing import ClassVar, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from longstride.protocols.fields import Fields, Items, Json, Unsupported


class Format(NamedTuple):
    field: str  # where the client gave it
    param: str
    value: object


def json_format(field: str, kind: str, schema: Json | None) -> list[Format]:
    if kind == "text":
        return []
    is_any_object = kind == "json_object" or schema is None
    return [Format(field, "json_schema", {"type": "object"} if is_any_object else schema)]


class NamedSchema(Fields):
    definition: Json | None = Field(None, alias="schema")  # pydantic has the name for a method


class ResponseFormat(Fields):
    """Of chat and text completions."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _has_schema(self) -> Self:
        if self.type == "json_schema" and self.json_schema is None:
            raise ValueError("should have a json_schema")
        return self

    def formats(self) -> list[Format]:
        schema = self.json_schema.definition if self.json_schema else None
        return json_format("response_format", self.type, schema)


class StructuredOutputs(Fields):
    """vLLM's."""

    unsupported: ClassVar[Unsupported] = {
        "structural_tag": (),
        "whitespace_pattern": (),
        "disable_additional_properties": (False,),
    }

    definition: object = Field(None, alias="json")  # a schema or its text, for SamplingParams to check
    json_object: bool = False
    regex: str | None = None
    choice: Items[str] | None = None
    grammar: str | None = None

    def formats(self) -> list[Format]:
        given = (
            ("json", "json_schema", self.definition),
            ("json_object", "json_schema", {"type": "object"} if self.json_object else None),
            ("regex", "regex", self.regex),
            ("choice", "choice", self.choice),
            ("grammar", "grammar", self.grammar),
        )
        return [
            Format(f"structured_outputs.{name}", param, value)
            for name, param, value in given
            if value is not None
        ]
