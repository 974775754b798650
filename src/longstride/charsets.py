"""Turns bytes into text."""

import io
import json
import re

_UNDECODED = re.compile("[\udc80-\udcff]")


def open_text(file: io.BufferedReader | io.BufferedRandom, encoding: str | None = None) -> io.TextIOWrapper:
    """Opens text in `encoding`, or else in UTF-8, UTF-16 or UTF-32, with every line end read as a newline."""
    return io.TextIOWrapper(file, encoding or json.detect_encoding(file.peek(4)), "surrogateescape")


def has_bad_bytes(text: str) -> bool:
    """Whether `open_text` met bytes that are not of the encoding. They spoil only their own line."""
    return _UNDECODED.search(text) is not None
