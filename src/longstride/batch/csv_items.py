"""Reads CSV as spreadsheets save it, and never lets a stray quote join rows or split a cell in silence."""

import csv
import re
import sys
from collections.abc import Iterator
from copy import copy
from itertools import islice, tee
from typing import TextIO

from longstride.batch.items import Item, is_blank
from longstride.batch.table_items import MAX_TITLE_ROWS, Columns, Header, find_header
from longstride.batch.template import Template
from longstride.errors import RequestError

# The first is for a table of one column, whose commas and semicolons are all text.
_DELIMITERS = ("\x1f", ",", ";", "\t", "|")
_NO_ROW = re.compile(r'[,;|"\s]*|"?sep=.?"?\s*', re.IGNORECASE)  # an empty one, or Excel's hint
_BAD_QUOTE = 'A quoted cell is not closed, or has a " in it that is not doubled.'
_PLAIN = "If quotes are plain text in this file, give --no-quotes."
_NEARBY_LINES = 50  # how far a cell that seems closed on its own line is suspected of running on


def csv_header(head: str, template: Template, delimiter: str | None, is_tsv: bool) -> Header:
    """Finds the header in the start of a file, and with it the delimiter, if none is given."""
    csv.field_size_limit(sys.maxsize)  # a row over our own limit is still read to its end
    lines = [f"{line}\n" for line in head.lstrip("\ufeff").split("\n")]
    delimiters = [delimiter] if delimiter else ["\t"] * is_tsv + list(_DELIMITERS)

    def readings(start: int) -> list[Header]:
        headers = []
        for each in delimiters:
            reader = csv.reader(lines[start:], delimiter=each, skipinitialspace=True)
            cells, line = next(reader), start + reader.line_num
            fits = [1 < len(row) <= len(cells) for row in islice(reader, MAX_TITLE_ROWS) if any(row)]
            is_spaced = f"{each} " in lines[start]
            headers.append(Header(cells, line, each, is_spaced, 2 * sum(fits) > len(fits)))
        return sorted(headers, key=lambda header: -len(header.cells))

    starts = (n for n, line in enumerate(lines) if not _NO_ROW.fullmatch(line))
    return find_header(map(readings, islice(starts, MAX_TITLE_ROWS)), template)


def read_csv(
    text: TextIO, header: Header, columns: Columns, quotes: bool | None, format_1: bool
) -> Iterator[Item]:
    """Yields the rows below the header.

    Many programs write tabs with no quoting at all. So where `quotes` is None, a table of tabs may have
    quotes that are plain text, until a doubled one shows that its writer quotes cells. A job begun
    in format 1 has a record for each line after a stray quote, so there each is judged alone.
    """
    delimiter, number = header.delimiter, header.line + 1
    *_, header_line = islice(text, header.line)
    padded = 0 < len(header.cells) - 1 <= header_line.count(f"{delimiter} ")
    may_be_plain = delimiter == "\t" and quotes is None
    delimiters = len(columns.names) - 1

    [lines] = tee(text, 1)  # a copy of it reads ahead
    while True:
        reader = csv.reader(
            copy(lines),
            delimiter=delimiter,
            quoting=csv.QUOTE_NONE if quotes is False else csv.QUOTE_MINIMAL,
            skipinitialspace=padded,
            strict=True,
        )
        try:
            cells, fault = next(reader), None
            row = list(islice(lines, reader.line_num))
        except StopIteration:
            return
        except csv.Error:
            row = [next(lines)]
            cells, fault = row[0].removesuffix("\n").split(delimiter), f"{_BAD_QUOTE} {_PLAIN}"
            below = [] if format_1 else islice(filter(str.strip, copy(lines)), 1)
            if may_be_plain and _have_tabs([*row, *below], delimiters):
                fault = None
            elif not format_1 and _may_run_on(row[0], copy(lines), delimiter):
                raise RequestError(f"Line {number}: {_BAD_QUOTE} So its end is unclear. {_PLAIN}") from None
        if may_be_plain and len(row) > 1:
            holds_a_tab = any("\t" in cell for cell in cells)
            if _have_tabs(row, 1 if holds_a_tab else delimiters):
                raise RequestError(
                    f"Line {number}: A cell opens with a quote and runs to line {number + len(row) - 1}, "
                    f"over what look like rows. {_PLAIN} If it is one cell, give --quotes."
                )
        elif may_be_plain and not format_1:
            may_be_plain = not any('"' in cell and _quoted(cell) in row[0] for cell in cells)
        if item := columns.item(number, cells, fault):
            yield item
        number += len(row)


def _have_tabs(lines: list[str], count: int) -> bool:
    return all(line.count("\t") >= count or is_blank(line) for line in lines)


def _quoted(cell: str) -> str:
    return '"' + cell.replace('"', '""') + '"'


def _may_run_on(line: str, below: Iterator[str], delimiter: str) -> bool:
    """Whether a later line may close the badly quoted cell in `line`, so that those between are no rows."""
    opening, closing = rf'(?:^|{re.escape(delimiter)}) *"', rf'"(?={re.escape(delimiter)}|$)'

    def less_whole_cells(text: str) -> str:
        return re.sub(f"{opening}.*?{closing}", "", text)

    is_open = re.search(opening, less_whole_cells(line))
    for count, rest in enumerate(map(less_whole_cells, islice(below, None if is_open else _NEARBY_LINES))):
        if re.search(closing, rest):
            return True
        # What closes from here on is this line's, which is checked in its turn. So time stays linear.
        if (rest.count('"') % 2 or count > _NEARBY_LINES) and re.search(opening, rest):
            break
    return False
