"""Reads text as people save it."""

from pathlib import Path

from longstride.charsets import find_encoding, nul_error
from longstride.errors import RequestError


def read_text(path: Path) -> str:
    try:
        return decode_text(path.read_bytes(), str(path))
    except OSError as error:
        raise RequestError(f"Cannot read {path}: {error.strerror}.") from error


def decode_text(data: bytes, source: str) -> str:
    """UTF-8, or whatever a byte-order mark says, with Windows and classic Mac line ends made plain."""
    encoding = find_encoding(data, source)
    try:
        text = _plain_line_ends(data.decode(encoding).lstrip("\ufeff"))
    except UnicodeDecodeError as error:
        line = _plain_line_ends(data[: error.start].decode(encoding, "replace")).count("\n") + 1
        raise RequestError(
            f"{source} is not valid {encoding.upper()} at byte {error.start}, on line {line}. "
            "Save it as UTF-8."
        ) from error
    if "\0" in text:
        raise nul_error(source)
    return text


def _plain_line_ends(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
