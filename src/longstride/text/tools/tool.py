"""A tool, and the schema that its arguments are held to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from longstride.errors import RequestError
from longstride.text.messages import map_strings
from longstride.text.schemas import Schema, map_schemas
from longstride.text.workarounds.json_schema import without_idle_keywords

_OTHER_SOURCES_OF_KEYS = {"$ref", "allOf", "anyOf", "oneOf", "patternProperties", "minProperties"}


@dataclass(frozen=True)
class InputFormat:
    """What a custom tool takes in place of JSON: any text, or text that matches a grammar."""

    syntax: Literal["text", "lark", "regex"]
    definition: str = ""


@dataclass(frozen=True)
class Tool:
    """A function that the model may call."""

    name: str
    description: str | None = None
    parameters: Mapping[str, Any] | None = None
    """The JSON Schema of an object. Without one, the tool takes no arguments."""
    strict: bool = False
    """Whether a schema that cannot be enforced in full is refused, and not relaxed."""
    input_format: InputFormat | None = None
    """Makes it a custom tool, whose one argument is the string `input`."""

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and self.name and self.name.isprintable()):
            raise RequestError(f"A tool's name must be printable text, not {self.name!r}.", "tools")
        if not isinstance(self.description, str | None):
            raise RequestError(f"The description of tool {self.name!r} must be a string.", "tools")
        match self.parameters:
            case {"type": kind} if "object" not in (kind if isinstance(kind, list) else [kind]):
                raise RequestError(f"The parameters of tool {self.name!r} must have type 'object'.", "tools")
            case None | Mapping():
                object.__setattr__(self, "parameters", map_strings(self.parameters, str, "tools"))
            case _:
                raise RequestError(f"The parameters of tool {self.name!r} must be a JSON Schema.", "tools")

    def declaration(self) -> dict[str, Any]:
        """The tool as chat templates expect it."""
        function = {
            "name": self.name,
            "description": self.description or "",
            "parameters": self.parameters or {"type": "object", "properties": {}},
        }
        return {"type": "function", "function": function}

    def schema(self) -> Schema:
        """The schema to generate. Arguments that the tool does not list are left out, unless invited."""
        schema: Schema = map_schemas(self.parameters or {"properties": {}}, without_idle_keywords)
        match schema.get("properties"), schema.get("required", []):
            case dict(listed), list(required) if _OTHER_SOURCES_OF_KEYS.isdisjoint(schema):
                if all(isinstance(key, str) and key in listed for key in required):
                    schema.setdefault("additionalProperties", False)
        return schema | {"type": "object"}


def check_names(tools: Sequence[Tool]) -> None:
    seen = set()
    for tool in tools:
        if tool.name in seen:
            raise RequestError(f"Two tools are named {tool.name!r}.", "tools")
        seen.add(tool.name)
