"""What the protocols' tools share: names, limits, and what a choice of tool asks of the answer."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Literal, TypeAlias, TypeVar

from pydantic import AfterValidator, Field
from pydantic_core import from_json

from longstride.errors import RequestError
from longstride.protocols.fields import Fields, Items, Json
from longstride.server import limits
from longstride.server.backend import ToolUse
from longstride.text.tools import Tool, check_names

T = TypeVar("T")
Mode: TypeAlias = Literal["auto", "none", "required"]

_NAME = re.compile(rf"[A-Za-z0-9_.:-]{{1,{limits.TOOL_NAME_CHARACTERS}}}")


def _check_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise ValueError(f"should be 1 to {limits.TOOL_NAME_CHARACTERS} letters, digits or marks of '_.:-'")
    return name


def _closed(arguments: str) -> str:
    """Clients send back a call that the token limit cut off. Refusing it would end their conversation."""
    try:
        from_json(arguments)
    except ValueError as error:
        if str(error).startswith("EOF"):
            with suppress(ValueError):
                return json.dumps(from_json(arguments, allow_partial="trailing-strings"))
    return arguments


ToolName = Annotated[str, AfterValidator(_check_name)]
EarlierArguments = Annotated[str, AfterValidator(_closed)]
Tools = Annotated[Items[T], Field(max_length=limits.TOOLS)]


class Function(Fields):
    name: ToolName
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None  # only echoed: arguments are always held to their schema

    def tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters)


@dataclass(frozen=True)
class Offer:
    """The tools that the prompt shows, and the calls that the answer may make."""

    shown: list[Tool]
    use: ToolUse | None


def offer(tools: list[Tool], mode: Mode, *, parallel: bool, only: Sequence[str] | None = None) -> Offer:
    """`only` narrows the calls and not the prompt, which then stays in the prefix cache."""
    check_names(tools)
    known = {tool.name for tool in tools}
    for name in only or ():
        if name not in known:
            raise RequestError(f"tool_choice names {name!r}, which is not in tools.", "tool_choice")
    allowed = tools if only is None else [tool for tool in tools if tool.name in only]
    if mode == "required" and not allowed:
        raise RequestError("tool_choice asks for a call, but there are no tools.", "tool_choice")
    if mode == "none" or not allowed:
        return Offer([], None)
    return Offer(tools, ToolUse(allowed, mode == "required", parallel))


def call(call_id: str, name: str, arguments: str | Json) -> Json:
    """An earlier call, as the tool formats take it."""
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
