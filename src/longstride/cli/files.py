"""Reads text as people save it."""

import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, cast

from longstride.charsets import has_bad_bytes, open_text
from longstride.errors import RequestError


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return "".join(read_lines(file, str(path)))
    except OSError as error:
        raise RequestError(f"Cannot read {path}: {error.strerror}.") from error


def read_schema(path: Path) -> str:
    """Reads a JSON Schema, and checks its syntax here, where the file's name is known."""
    text = read_text(path)
    try:
        json.loads(text)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"{path} is not valid JSON: {error}.") from error
    return text


def read_lines(stream: BinaryIO, source: str) -> Iterator[str]:
    """Yields each line as soon as it comes, for a program that awaits one answer before it sends more."""
    text = open_text(cast(io.BufferedReader, stream))
    try:
        for number, line in enumerate(text, 1):
            if has_bad_bytes(line) or "\0" in line:
                raise RequestError(
                    f"{source} is not UTF-8 on line {number}. Save it as plain text, in UTF-8."
                )
            yield line.lstrip("\ufeff")
    except UnicodeError as error:
        raise RequestError(f"{source} is not text ({error}). Save it as plain text, in UTF-8.") from error
    finally:
        if not text.closed:
            text.detach()  # or it would close standard input
