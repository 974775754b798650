"""Reads JSON Lines, and what people save in its place: one array, or indented objects in a row."""

import json
import re
from collections.abc import Iterator
from typing import TextIO

from longstride.batch.items import Item, is_blank, text_fault
from longstride.errors import RequestError

_CHUNK = 1 << 16
_DECODER = json.JSONDecoder(strict=False)
_SPANS_LINES = re.compile(r'[\s\ufeff]*(\[(\s*[{\]]|[ \t]*\n)|\{[ \t]*\n\s*")')
_BETWEEN_VALUES = re.compile(r"[\s\ufeff\x1a,\[\]]*")


def read_json(text: TextIO, head: str) -> Iterator[Item]:
    for line, value in _values(text) if _SPANS_LINES.match(head) else enumerate(text, 1):
        if not is_blank(value):  # files joined end to end keep their marks, and an array's lines their commas
            yield json_item(line, value.lstrip("\ufeff").rstrip().removesuffix(","))


def json_item(line: int, text: str) -> Item:
    fault = text_fault(text)
    try:
        value = _DECODER.decode(text)
        if isinstance(value, dict):
            return Item(line, text, value, fault)
        problem = 'It must be a JSON object, as in {"prompt": "Hi"}.'
    except json.JSONDecodeError as error:
        place = f"column {error.colno}" if error.lineno == 1 else f"line {line + error.lineno - 1}"
        problem = f"It is not valid JSON at {place}: {error.msg.removesuffix(' at')}."
    except (RecursionError, ValueError):
        problem = "It is nested too deeply, or has a number with too many digits."
    return Item(line, text, fault=fault or problem)


def _values(text: TextIO) -> Iterator[tuple[int, str]]:
    """Yields the text of each value, with its first line, and never holds much more than one."""
    line, held, done, brackets = 1, "", 0, 0
    while True:
        gap = _BETWEEN_VALUES.match(held, done)
        assert gap
        start = gap.end()
        try:
            end = _DECODER.raw_decode(held, start)[1]
        except (ValueError, RecursionError) as error:
            # It is incomplete or invalid. An invalid one ends where a line opens the next, as it was opened,
            # or where the array's last line follows it.
            indent = re.escape(gap[0].rpartition("\n")[2])
            ending = re.compile(rf"\n{indent}\{{|(?<=\}})\n\](?=\s*\Z)")
            found = ending.search(held, getattr(error, "pos", start)) and ending.search(held, start)
            end = found.start() if found else len(held)
        if end == len(held) and (more := text.read(max(_CHUNK, end - done))):
            held, done = held[done:] + more, 0
            continue
        line += gap[0].count("\n")
        brackets += gap[0].count("[") - gap[0].count("]")
        if start == end:
            break
        if end == len(held) and brackets:  # there is no telling how many values the rest holds
            fault = json_item(line, held[start:]).fault or "Its array is not closed."
            raise RequestError(f"Line {line}: {fault}")
        yield line, held[start:end]
        line, done = line + held.count("\n", start, end), end
    if brackets:
        raise RequestError(f"Line {line}: The file ends before its array is closed.")
