"""A tool, and the values that its arguments are held to."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from longstride.errors import RequestError
from longstride.text.grammars.cases import InputFormat, Member, Node, Object, String
from longstride.text.grammars.keywords import TYPES
from longstride.text.grammars.reading import read_schema
from longstride.text.messages import SHOWN_DEPTH, map_strings, mend, shallow
from longstride.text.schemas import Schema, SchemaError, refusal

_INPUT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_ANY_OBJECT = {"type": "object"}
_GRAMMAR_NAMES = {"lark": "Lark grammar", "regex": "regular expression"}
_SOURCES_OF_KEYS = {"$ref", "allOf", "anyOf", "oneOf", "patternProperties", "minProperties", "required"}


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
        # Where a subschema has become text, the grammar passes over it as it does any malformed keyword.
        parameters = shallow(self.parameters)
        if self.strict and parameters != self.parameters:
            raise refusal("tools", f"its schema is nested more than {SHOWN_DEPTH} levels deep", self.name)
        parameters = map_strings(parameters, mend, "tools")
        if not isinstance(parameters, dict | None):
            if self.strict:
                raise RequestError(f"The parameters of tool {self.name!r} must be a JSON Schema.", "tools")
            parameters = _ANY_OBJECT
        kind = (parameters or {}).get("type", "object")
        if self.strict and "object" not in (kind if isinstance(kind, list) else [kind]):
            raise RequestError(f"The parameters of tool {self.name!r} must have type 'object'.", "tools")
        object.__setattr__(self, "parameters", _INPUT if self.input_format else parameters)

    def declaration(self) -> dict[str, Any]:
        """The tool as chat templates expect it."""
        description = self.description or ""
        if grammar := self._grammar:
            rule = f"The input must match this {_GRAMMAR_NAMES[grammar.syntax]}:\n{grammar.definition}"
            description = f"{description}\n\n{rule}".lstrip()
        parameters = self.parameters or {"type": "object", "properties": {}}
        function = {"name": self.name, "description": description, "parameters": parameters}
        return {"type": "function", "function": function}

    def arguments(self) -> Node:
        """The arguments to generate. Raises SchemaError if it takes a `relaxed` tool to have any."""
        if isinstance(self._arguments, Exception):
            raise self._arguments
        return self._arguments

    @cached_property
    def _arguments(self) -> Node | SchemaError | RecursionError:
        """The outcome of reading the schema, kept for the parser of each sample."""
        if self._grammar:
            text = Node("#/properties/input", [String(grammar=self._grammar)])
            return Node("#", [Object([Member("input", text, required=True)], [])])
        schema = dict(self.parameters or {"properties": {}})
        # Deeper down, an empty list of properties stands for any object. Here it stands for no arguments.
        if schema.get("properties") == {} and not any(map(schema.get, _SOURCES_OF_KEYS)):
            schema.setdefault("additionalProperties", False)
        try:
            return read_schema(schema, strict=self.strict, object_only=True)
        except (SchemaError, RecursionError) as error:
            return error.with_traceback(None)

    @cached_property
    def relaxed(self) -> "Tool | None":
        """The tool with less to enforce, for when its grammar cannot be made. None if there is no less.

        A custom tool then takes any text. Another keeps its arguments' names and types, and then nothing.
        """
        if self._grammar:
            return replace(self, input_format=InputFormat("text"))
        if self.strict or self.input_format or self.parameters in (None, _ANY_OBJECT):
            return None
        outline = _outline(self.parameters or {})
        return replace(self, parameters=_ANY_OBJECT if outline == self.parameters else outline)

    @property
    def _grammar(self) -> InputFormat | None:
        return self.input_format if self.input_format and self.input_format.syntax != "text" else None


def _outline(schema: Mapping[str, Any]) -> Schema:
    listed = schema.get("properties")
    if not (listed and isinstance(listed, dict)):
        return _ANY_OBJECT
    properties = {
        key: {"type": part["type"]} if isinstance(part, dict) and part.get("type") in TYPES else {}
        for key, part in listed.items()
    }
    outline = {"type": "object", "properties": properties, "required": schema.get("required", [])}
    is_open = any(
        schema.get(keyword) for keyword in _SOURCES_OF_KEYS - {"required"} | {"additionalProperties"}
    )
    return outline | ({"additionalProperties": True} if is_open else {})
