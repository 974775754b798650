"""What the protocols' tools share: their names and limits, and the kinds that OpenAI's two have in common."""

import logging
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from typing import Annotated, Any, Literal, TypeAlias, TypeVar

from pydantic import AfterValidator, AliasChoices, BeforeValidator, Field

from longstride.protocols import limits
from longstride.protocols.body import parse_json
from longstride.protocols.fields import Fields, Items
from longstride.text.tools import InputFormat, Tool

_log = logging.getLogger("longstride")

T = TypeVar("T")
Mode: TypeAlias = Literal["auto", "none", "required"]

_DELIMITERS = re.compile(r'[<>{}"\\]')  # of one tool format or another


def _check_name(name: str) -> str:
    if not (0 < len(name) <= limits.TOOL_NAME_CHARACTERS and name.isprintable()) or _DELIMITERS.search(name):
        raise ValueError(f'should be 1 to {limits.TOOL_NAME_CHARACTERS} characters, with none of <>{{}}"\\')
    return name


def _check_hosted(kind: str) -> str:
    """Refuses a client's own tool in another route's shape, which must not be left out in silence."""
    if kind in ("function", "custom", "namespace"):
        raise ValueError("should be a kind of tool that this route has")
    return kind


def _as_schema(given: object) -> object:
    """Reads a schema that is JSON text. Tool judges the value."""
    if isinstance(given, str):
        with suppress(ValueError):
            return parse_json(given.encode())
    return None if given == [] else given  # PHP and Lua write an empty object as an empty list


# Under OpenAI's, Anthropic's or MCP's name. A tool whose schema was missed would be called with no arguments.
Parameters = Annotated[
    Any,
    BeforeValidator(_as_schema),
    Field(validation_alias=AliasChoices("parameters", "input_schema", "inputSchema")),
]
ToolName = Annotated[str, AfterValidator(_check_name)]
Tools = Annotated[Items[T], Field(max_length=limits.TOOLS)]


class Function(Fields):
    name: ToolName
    description: str | None = None
    parameters: Parameters = None
    strict: bool | None = None

    def tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters, strict=bool(self.strict))


class CustomGrammar(Fields):
    syntax: Literal["text", "lark", "regex"] = "text"
    definition: str = ""


class CustomFormat(CustomGrammar):
    type: Literal["text", "grammar"]
    grammar: CustomGrammar | None = None  # chat completions nests it


class Custom(Fields):
    """A tool whose input is raw text. The model sees a function with the one argument `input`."""

    name: ToolName
    description: str | None = None
    format: CustomFormat = CustomFormat(type="text")

    def tool(self) -> Tool:
        grammar = self.format.grammar or self.format
        return Tool(self.name, self.description, input_format=InputFormat(grammar.syntax, grammar.definition))


class HostedTool(Fields):
    """A tool that the vendor would run, or whose schema only the vendor knows. It is left out."""

    type: Annotated[str, AfterValidator(_check_hosted)]


def without_hosted(tools: Iterable[T | HostedTool]) -> list[T]:
    kept = []
    for tool in tools:
        if isinstance(tool, HostedTool):
            _log_hosted(tool.type[:64])
        else:
            kept.append(tool)
    return kept


@lru_cache(64)  # once for each kind, since an agent sends it with every request
def _log_hosted(kind: str) -> None:
    _log.warning("The hosted tool %a is left out of requests: only a client's own tools can be called.", kind)
