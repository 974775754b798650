"""The parts of an answer. The same three serve from the tool formats' parsers to the Python API."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, TypeAlias

from pydantic_core import from_json


@dataclass(frozen=True, slots=True)
class Text:
    text: str


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A call that the model made. In a piece, it holds only what is new of the arguments."""

    id: str
    name: str
    text: str
    """The arguments, as JSON."""
    complete: bool = False
    """False if the token limit cut it off."""

    @property
    def arguments(self) -> dict[str, Any]:
        """The arguments as a dict. Of a call that was cut off, as much as can be read."""
        with suppress(ValueError):
            return dict(from_json(self.text, allow_partial="trailing-strings"))
        return {}


Part: TypeAlias = Text | Reasoning | ToolCall


def text_of(parts: Iterable[Part], kind: type[Part]) -> str:
    return "".join([part.text for part in parts if type(part) is kind])


def owner_of(part: Part) -> object:
    """Equal for two neighbouring parts if the second continues the first."""
    return part.id if isinstance(part, ToolCall) else type(part)


def join_parts(parts: Iterable[Part]) -> list[Part]:
    runs = [list(run) for _, run in groupby(parts, owner_of)]
    return [
        replace(run[-1], text="".join([part.text for part in run])) if run[1:] else run[0] for run in runs
    ]
