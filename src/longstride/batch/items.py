"""The item that every kind of input is reduced to, and the reader of its lines."""

import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TextIO

from longstride.protocols.limits import BODY_BYTES

MAX_CHARACTERS = BODY_BYTES
TOO_LONG = f"It is over the limit of {MAX_CHARACTERS:,} characters."

# Bytes that cannot be decoded become a lone surrogate, which no valid text has, and so spoil only their line.
MARK_BAD_BYTES = "longstride-mark"
_MARK = "\udc80"
codecs.register_error(MARK_BAD_BYTES, lambda error: (_MARK, getattr(error, "end", 0)))

_BLANK = re.compile(r"[\s\ufeff\x1a]*")  # with the marks that open and, from DOS, close a file


@dataclass(frozen=True, slots=True)
class Item:
    """One entry of the input: a JSON object or a table's row, or else what is wrong with it."""

    line: int  # where it starts, from 1
    fields: dict[str, Any] = field(default_factory=dict)
    characters: int = 0
    fault: str | None = None


def read_lines(text: TextIO) -> Iterator[str]:
    """Yields the lines. One that is too long is cut just past the limit, so it is never held whole."""
    while line := text.readline(MAX_CHARACTERS + 1):
        rest = line
        while rest and not rest.endswith("\n"):
            rest = text.readline(MAX_CHARACTERS)
        yield line


def is_blank(text: str) -> bool:
    return _BLANK.fullmatch(text) is not None


def text_fault(text: str) -> str | None:
    if len(text) > MAX_CHARACTERS:
        return TOO_LONG
    if _MARK in text:
        return "It has bytes that are not UTF-8, as in a Windows-1252 file. Save the file as UTF-8."
    return None
