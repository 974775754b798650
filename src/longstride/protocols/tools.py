"""What the protocols' tools share: their names and limits, and OpenAI's function."""

import re
from typing import Annotated, Literal, TypeAlias, TypeVar

from pydantic import AfterValidator, Field

from longstride.protocols import limits
from longstride.protocols.fields import Fields, Items, Json
from longstride.text.tools import Tool

T = TypeVar("T")
Mode: TypeAlias = Literal["auto", "none", "required"]

_NAME = re.compile(rf"[A-Za-z0-9_.:-]{{1,{limits.TOOL_NAME_CHARACTERS}}}")


def _check_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise ValueError(f"should be 1 to {limits.TOOL_NAME_CHARACTERS} letters, digits or marks of '_.:-'")
    return name


ToolName = Annotated[str, AfterValidator(_check_name)]
Tools = Annotated[Items[T], Field(max_length=limits.TOOLS)]


class Function(Fields):
    name: ToolName
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    def tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters, strict=bool(self.strict))


def thinks(effort: str | None) -> bool | None:
    """The template's switch for an effort of reasoning."""
    return None if effort is None else effort != "none"
