"""Reads text as people save it."""

from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from longstride.charsets import find_encoding, nul_error
from longstride.errors import RequestError


def read_text(path: Path) -> str:
    try:
        return decode_text(path.read_bytes(), str(path))
    except OSError as error:
        raise RequestError(f"Cannot read {path}: {error.strerror}.") from error


def decode_text(data: bytes, source: str) -> str:
    """Decodes UTF-8, or whatever a byte-order mark says, and makes Windows and old Mac line ends plain."""
    return _decode(data, find_encoding(data, source), source)


def decode_lines(stream: BinaryIO, source: str) -> Iterator[str]:
    """Yields each line as soon as it comes, for a program that awaits one answer before it sends more."""
    data = stream.readline()
    if (encoding := find_encoding(data, source)) != "utf-8":  # the others' line ends are not single bytes
        data += stream.read()
    bytes_before = lines_before = 0
    while data:
        text = _decode(data, encoding, source, bytes_before, lines_before)
        yield from text.removesuffix("\n").split("\n")
        bytes_before += len(data)
        lines_before += text.count("\n")
        data = stream.readline()


def _decode(data: bytes, encoding: str, source: str, bytes_before: int = 0, lines_before: int = 0) -> str:
    try:
        text = _plain_line_ends(data.decode(encoding).lstrip("\ufeff"))
    except UnicodeDecodeError as error:
        line = (
            lines_before + _plain_line_ends(data[: error.start].decode(encoding, "replace")).count("\n") + 1
        )
        raise RequestError(
            f"{source} is not valid {encoding.upper()} at byte {bytes_before + error.start}, on line {line}. "
            "Save it as UTF-8."
        ) from error
    if "\0" in text:
        raise nul_error(source)
    return text


def _plain_line_ends(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
