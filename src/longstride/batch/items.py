"""The item that every kind of input is reduced to."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from longstride.charsets import has_bad_bytes
from longstride.protocols.body import picture_bytes
from longstride.protocols.limits import BODY_BYTES, BODY_BYTES_WITH_PICTURES

MAX_CHARACTERS = BODY_BYTES
NAME_THE_ENCODING = "Give its encoding, as in --encoding cp1252 for Windows-1252, or save it as UTF-8."

_BLANK = re.compile(r"[\s\ufeff\x1a]*")  # with the marks that open and, from DOS, close a file


@dataclass(frozen=True, slots=True)
class Item:
    """One entry of the input: a JSON object or a table's row, with what is wrong with it, if anything."""

    line: int  # where it starts, from 1
    text: str  # all that it holds, as JSON. Its digest tells when it has been edited
    fields: dict[str, Any] = field(default_factory=dict)
    fault: str | None = None
    cells: Sequence[object] = ()  # a row's, one for each column, since columns may share a name or have none
    is_short: bool = False  # whether it is a row of text with fewer cells than the header


def is_blank(text: str) -> bool:
    return _BLANK.fullmatch(text) is not None


def text_fault(text: str) -> str | None:
    if len(text) > MAX_CHARACTERS and (
        len(text) > BODY_BYTES_WITH_PICTURES
        or len(text) - picture_bytes(text.encode("ascii", "replace")) > MAX_CHARACTERS
    ):
        most = f"{MAX_CHARACTERS:,} characters, or {BODY_BYTES_WITH_PICTURES:,} with pictures"
        return f"It is over the limit of {most}."
    if has_bad_bytes(text):
        return f"It has bytes that are not of the file's encoding. {NAME_THE_ENCODING}"
    return None
