"""Turns bytes into text."""

import codecs
import io
import json

# What cannot be decoded becomes a lone surrogate, which no valid text has. Python's surrogateescape would
# lose its step in UTF-16, and with it all the lines below.
_UNDECODED, _MARK = "\udc80", "longstride-mark"
codecs.register_error(_MARK, lambda error: (_UNDECODED, getattr(error, "end", 0)))


def open_text(file: io.BufferedReader | io.BufferedRandom, encoding: str | None = None) -> io.TextIOWrapper:
    """Opens text in `encoding`, or else in UTF-8, UTF-16 or UTF-32, with every line end read as a newline."""
    return io.TextIOWrapper(file, encoding or json.detect_encoding(file.peek(4)), _MARK)


def has_bad_bytes(text: str) -> bool:
    """Whether `open_text` met bytes that are not of the encoding. They spoil only their own line."""
    return _UNDECODED in text
