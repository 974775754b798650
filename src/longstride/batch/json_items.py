"""Reads JSON Lines, and what people save in its place: one array, or indented objects in a row."""

import json
import re
from collections.abc import Iterator
from typing import TextIO

from longstride.batch.items import MAX_CHARACTERS, Item, is_blank, read_lines, text_fault
from longstride.errors import RequestError

_CHUNK = 1 << 16
_ARRAY = re.compile(r"[\s\ufeff]*\[(\s*[{\]]|[ \t]*\n)")
_INDENTED_OBJECT = re.compile(r'[\s\ufeff]*\{[ \t]*\n\s*"')
_STRUCTURE = re.compile(r'\\.|["\[\]{},\n]')


def read_json(text: TextIO, head: str, source: str) -> Iterator[Item]:
    spans_lines = _ARRAY.match(head) or _INDENTED_OBJECT.match(head)
    for line, value in _values(text, source) if spans_lines else enumerate(read_lines(text), 1):
        if len(value) > MAX_CHARACTERS or not is_blank(value):
            yield _item(line, value)


def _item(line: int, text: str) -> Item:
    if fault := text_fault(text):
        return Item(line, fault=fault)
    try:
        # Files joined end to end keep their marks, and lines cut out of an array their commas.
        value = json.loads(text.lstrip("\ufeff").rstrip().removesuffix(","), strict=False)
    except json.JSONDecodeError as error:
        place = f"column {error.colno}" if error.lineno == 1 else f"line {line + error.lineno - 1}"
        return Item(line, fault=f"It is not valid JSON at {place}: {error.msg.removesuffix(' at')}.")
    except RecursionError:
        return Item(line, fault="It is nested too deeply.")
    except ValueError:
        return Item(line, fault="It has a number with too many digits.")
    if not isinstance(value, dict):
        return Item(line, fault='It must be a JSON object, as in {"prompt": "Hi"}.')
    return Item(line, value, len(text))


def _values(text: TextIO, source: str) -> Iterator[tuple[int, str]]:
    """Cuts out the values, by their brackets alone, so that one that is not valid spoils no other.

    Each comes with its first line. Outermost arrays are opened, and the gaps between values come too.
    """
    line = first_line = 1
    depth, in_array, in_string, value = 0, False, False, ""
    while chunk := text.read(_CHUNK):
        if (len(chunk) - len(chunk.rstrip("\\"))) % 2:  # keeps an escape in one piece
            chunk += text.read(1)
        start = 0
        for match in _STRUCTURE.finditer(chunk):
            mark, ends = match[0], False
            if mark == "\n":
                line, in_string, ends = line + 1, False, not depth
            elif mark == '"':
                in_string = not in_string
            elif in_string or len(mark) > 1:
                continue
            elif depth:
                depth += (mark in "[{") - (mark in "]}")
                if not depth:
                    yield first_line, value + chunk[start : match.end()]
                    value, start, first_line = "", match.end(), line
            elif mark == "{" or (mark == "[" and in_array):
                yield first_line, value + chunk[start : match.start()]
                value, start, depth = "", match.start(), 1
            elif mark != "}":
                in_array, ends = in_array if mark == "," else mark == "[", True
            if ends:
                yield first_line, value + chunk[start : match.start()]
                value, start, first_line = "", match.end(), line
        if len(value) <= MAX_CHARACTERS:
            value += chunk[start:]
    if depth or in_array:
        what = f"the value that starts on line {first_line}" if depth else "its array"
        raise RequestError(f"{source} ends before {what} is closed. Is a bracket or a quote missing?")
    yield first_line, value
