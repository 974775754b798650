"""Reads CSV as spreadsheets save it. The template's columns show the header and the separator."""

import csv
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TextIO

from longstride.batch.items import MAX_CHARACTERS, TOO_LONG, Item, is_blank, read_lines, text_fault
from longstride.batch.template import Template
from longstride.errors import RequestError

# The first is for a table of one column, whose commas and semicolons are all text.
_SEPARATORS = ("\x1f", ",", ";", "\t", "|")
_SEPARATOR_HINT = re.compile(r'"?sep=.?"?\s*', re.IGNORECASE)  # Excel's
_MAX_TITLE_LINES = 20


@dataclass(frozen=True)
class _Header:
    names: list[str]
    last_line: int
    separator: str
    separators: int
    padded: bool  # a space follows each of them


def read_table(text: TextIO, head: str, source: str, template: Template) -> Iterator[Item]:
    if is_blank(head):
        return
    try:
        header = _find_header(head, template)
    except RequestError as error:
        raise RequestError(f"{source}, in its header: {error}", "template") from None
    lines = _Lines(read_lines(text))
    for _ in range(header.last_line):
        next(lines, None)
    while (item := _read_row(lines, header)) is not None:
        if item.fields or item.fault:
            yield item


def has_header(head: str, template: Template) -> bool:
    try:
        _find_header(head, template)
    except RequestError:
        return False
    return True


def _find_header(head: str, template: Template) -> _Header:
    """Finds the first row with the template's columns, if only narrower rows, such as a title, are above."""
    csv.field_size_limit(MAX_CHARACTERS)
    lines = [f"{line}\n" for line in head.split("\n")]
    starts = [n for n, line in enumerate(lines) if not (is_blank(line) or _SEPARATOR_HINT.fullmatch(line))]
    widest_above, refusals = 0, []
    for start in starts[:_MAX_TITLE_LINES]:
        readings = [_read_header(lines, start, separator) for separator in _SEPARATORS]
        readings.sort(key=lambda header: -header.separators)
        for header in readings:
            if _width(header) > widest_above:
                try:
                    if fault := text_fault("".join(header.names)):
                        raise RequestError(fault)
                    template.fields_used(header.names, "column")
                    return header
                except RequestError as error:
                    refusals.append(error)
        widest_above = max(widest_above, _width(readings[0]))
    raise refusals[0] if refusals else RequestError("It names no columns.")


def _read_header(lines: list[str], start: int, separator: str) -> _Header:
    reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True)
    names = [name.strip() for name in next(reader)]
    separators = len(names) - 1
    padded = 0 < separators <= lines[start].count(f"{separator} ")
    while names and not names[-1]:
        names.pop()
    return _Header(names, start + reader.line_num, separator, separators, padded)


def _width(header: _Header) -> int:
    return sum(map(bool, header.names))


class _Lines:
    """Remembers the lines of the row being read, so that a stray quote cannot swallow the rows below it."""

    def __init__(self, lines: Iterator[str]) -> None:
        self.number = self.characters = 0
        self.row: list[str] = []
        self._lines = lines
        self._again: deque[str] = deque()

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        line = self._again.popleft() if self._again else next(self._lines)
        self.number += 1
        self.characters += len(line)
        self.row.append(line)
        if self.characters > MAX_CHARACTERS:
            raise csv.Error
        return line

    def begin_row(self) -> None:
        self.row, self.characters = [], 0

    def keep_only_first(self) -> None:
        self._again.extendleft(reversed(self.row[1:]))
        self.number -= len(self.row) - 1
        del self.row[1:]


def _read_row(lines: _Lines, header: _Header) -> Item | None:
    """Reads the next row. Returns None at the end, and an item with no fields for an empty row."""
    lines.begin_row()
    line, width = lines.number + 1, len(header.names)
    try:
        cells = next(
            csv.reader(lines, delimiter=header.separator, skipinitialspace=header.padded, strict=True)
        )
    except StopIteration:
        return None
    except csv.Error:
        lines.keep_only_first()
        if len(lines.row[0]) > MAX_CHARACTERS:
            return Item(line, fault=TOO_LONG)
        cells = lines.row[0].removesuffix("\n").split("\t")
        if header.separator != "\t" or len(cells) < width:  # many writers of tabs quote nothing
            return Item(line, fault='A quoted cell is not closed, or has a " in it that is not doubled.')
    if fault := text_fault("".join(lines.row)):
        return Item(line, fault=fault)
    if all(map(is_blank, cells)):
        return Item(line)
    if len(cells) < width or not all(map(is_blank, cells[width:])):  # the columns may have shifted
        advice = "line break" if len(cells) < width else repr(header.separator)
        counts = f"Its cells number {len(cells)}, and the header's {width}."
        return Item(line, fault=f"{counts} A cell with a {advice} in it must be quoted.")
    return Item(line, dict(zip(header.names, cells, strict=False)), lines.characters)
