"""Reads text as people save it."""

import codecs
from pathlib import Path

from longstride.errors import RequestError

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: Path) -> str:
    try:
        return decode_text(path.read_bytes(), str(path))
    except OSError as error:
        raise RequestError(f"Cannot read {path}: {error.strerror}.") from error


def decode_text(data: bytes, source: str) -> str:
    """UTF-8, or whatever a byte-order mark says, with Windows and classic Mac line ends made plain."""
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8")
    try:
        text = data.decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise RequestError(
            f"{source} is not valid {encoding.upper()} at byte {error.start}, on line {line}. "
            "Save it as UTF-8."
        ) from error
    if "\0" in text:
        raise RequestError(f"{source} holds NUL bytes, so it is binary or unmarked UTF-16. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")
