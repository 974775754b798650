"""Reduces what a caller sends to plain data that a chat template may be given."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from longstride.errors import RequestError

_MAX_DEPTH = 100  # far beyond real tool schemas, and well inside Python's recursion limit
SHOWN_DEPTH = 64  # of a schema or of arguments, which leaves room for the messages around them


@dataclass(frozen=True)
class Marker:
    """The text of a control token that our own code puts in a message. No request can spell one."""

    text: str


class Markup:
    """A message's text with control tokens in it, for what a chat template cannot write by itself.

    A template is given it as one string. Its plain pieces are guarded like any caller's text.
    """

    def __init__(self, *pieces: "str | Marker | Markup") -> None:
        self.pieces = pieces


def check_text(text: object, param: str) -> str:
    if not isinstance(text, str):
        raise RequestError(f"{param} must be a string, not {type(text).__name__}.", param)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        code = ord(text[error.start])
        raise RequestError(f"There is a lone surrogate (U+{code:X}) in {param}.", param) from None
    return text


def mend(text: str) -> str:
    """The text with U+FFFD for each lone surrogate."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def shallow(value: Any, levels: int = SHOWN_DEPTH) -> Any:
    """A copy of JSON data in which whatever lies below `levels` levels has become its JSON text."""
    if not isinstance(value, dict | list):
        return value
    if not levels:
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, list):
        return [shallow(item, levels - 1) for item in value]
    return {key: shallow(item, levels - 1) for key, item in value.items()}


def map_strings(value: object, change: Callable[[str], str], param: str, depth: int = 0) -> Any:
    """A copy of JSON-like data with every string changed, keys included.

    Other objects are refused: a template could call their methods, or print text that was never changed.
    """
    if depth > _MAX_DEPTH:
        raise RequestError(f"The data in {param} is nested more than {_MAX_DEPTH} levels deep.", param)

    def inner(item: object) -> Any:
        return map_strings(item, change, param, depth + 1)

    match value:
        case str():
            return check_text(change(str.__str__(value)), param)  # an enum member becomes its value
        case Markup():
            return "".join(
                piece.text if isinstance(piece, Marker) else inner(piece) for piece in value.pieces
            )
        case None | int() | float():
            return value
        case Mapping() if not any(isinstance(key, tuple) for key in value):
            return {inner(key): inner(item) for key, item in value.items()}
        case list() | tuple():
            return [inner(item) for item in value]
    raise RequestError(f"Only JSON data can go in {param}, not this {type(value).__name__}.", param)
