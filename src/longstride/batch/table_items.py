"""Makes items of a table's rows. The template's columns show which row is the header."""

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date, time

from longstride.batch.items import NAME_THE_ENCODING, Item, is_blank, text_fault
from longstride.batch.template import Template, fold
from longstride.charsets import has_bad_bytes
from longstride.errors import RequestError

MAX_TITLE_ROWS = 20


@dataclass(frozen=True)
class Header:
    """A row, read as the names of the columns."""

    cells: Sequence[object]
    line: int  # its last
    delimiter: str = ""
    is_spaced: bool = False  # whether a space follows a delimiter, as in a sentence
    fits_rows: bool = True  # whether most rows below it have several cells, and no more than it has
    has_title: bool = False  # whether rows above it are left out

    @property
    def names(self) -> list[str]:
        names = [cell_text(cell).lstrip("\ufeff").strip() for cell in self.cells]
        while names and not names[-1]:
            names.pop()
        return names

    @property
    def width(self) -> int:
        return sum(map(bool, self.names))


def find_header(rows: Iterable[Sequence[Header]], template: Template) -> Header:
    """Finds the first row with the template's columns that has only a title above it.

    Each row comes in every way that it can be read, the likeliest first. A title is narrower than the header,
    or an empty row sets it apart. A row of one cell may be a title even if it names a column, so it gives way
    to a header below it, but not to a text such as `Call, text or write`, which the next rows do not fit.
    A title such as `Feedback, May` or `Feedback,2024` gives way to a header in the next row.
    """
    found: Header | None = None
    refusals: list[tuple[int, RequestError]] = []
    widest_above = last_line = 0
    doubt, has_gap = "", False
    for number, readings in enumerate(rows):
        if found and found.width > 1:
            below = (each for each in readings if each.width >= found.width and not each.is_spaced)
            return next(
                (replace(each, has_title=True) for each in below if _names_all(each, template)), found
            )
        is_first_gap = number > 0 and not has_gap and readings[0].line > last_line + 1
        has_gap |= is_first_gap
        for header in readings:
            is_wider = header.width > widest_above
            try:
                template.fields_used(header.names, "column")
            except RequestError as error:
                refusals += [(header.width, error)] * is_wider
                continue
            if found and header.width > 1 and header.is_spaced and not header.fits_rows:
                continue
            is_second_of_one_column = number == 1 and header.width == widest_above == 1
            if is_wider or is_second_of_one_column or (is_first_gap and not found):
                found = replace(header, has_title=number > 0)
                if header.width > 1 and not (header.is_spaced or any(map(str.isdigit, header.names))):
                    return found
                break
            doubt = doubt or f" If line {header.line} is the header, delete the lines above it."
        widest_above, last_line = max(widest_above, readings[0].width), readings[0].line
    if found:
        return found
    if not refusals:
        raise RequestError("It names no columns.")
    raise RequestError(f"{max(refusals, key=lambda each: each[0])[1]}{doubt}")


def _names_all(header: Header, template: Template) -> bool:
    with suppress(RequestError):
        return bool(template.fields_used(header.names, "column"))
    return False


class Columns:
    """The columns of a table, which make an item of each row."""

    def __init__(self, header: Header, template: Template) -> None:
        self.names = header.names
        self.header_line = header.line if header.has_title else None  # if there is a title to tell of
        if has_bad_bytes("".join(self.names)):
            raise RequestError(
                f"Line {header.line}: The header is not of the file's encoding. {NAME_THE_ENCODING}"
            )
        self._delimiter = header.delimiter
        self._keys = [fold(name) for name in self.names]
        self._first_used = min(map(self.names.index, template.fields_used(self.names, "column").values()))

    def item(self, line: int, cells: Sequence[object], fault: str | None = None) -> Item | None:
        """Returns the row's item, or None for an empty row. Empty cells at its end may be left out."""
        texts, width = [cell_text(cell) for cell in cells], len(self.names)
        if all(map(is_blank, texts)):
            return None
        fault = fault or text_fault("".join(texts))
        if fold(texts[0]) == self._keys[0] and width > 1 and list(map(fold, texts[:width])) == self._keys:
            fault = fault or "It repeats the header, as where files were joined. Delete it."
        elif self._delimiter and len(texts) == 1 and texts[0].strip() == "```":
            fault = fault or "It is the end of a Markdown code block, and no row. Delete it."
        counts = f"Its cells number {len(cells)}, and the header's {width}."
        if not all(map(is_blank, texts[width:])):  # the columns may have shifted
            advice = f"A cell with a {self._delimiter!r} in it must be quoted."
            fault = fault or f"{counts} {advice if self._delimiter else 'Give each column a name.'}"
            cells = texts = [*texts[: width - 1], (self._delimiter or " ").join(texts[width - 1 :])]
        elif self._delimiter and len(cells) <= self._first_used:  # it would be a prompt with nothing in it
            fault = fault or f"{counts} A cell with a line break in it must be quoted."
        padding = [""] * (width - len(cells))
        held = json.dumps([pair for pair in zip(self._keys, texts, strict=False) if pair[1]])
        fields = dict(zip(self.names, texts + padding, strict=False))
        return Item(line, held, fields, fault, [*cells[:width], *padding], bool(self._delimiter and padding))


def cell_text(value: object) -> str:
    """Returns a cell's value as text. A workbook's numbers have 15 digits, as Excel shows them."""
    if isinstance(value, date | time):
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, bool):
        return str(value).upper()
    return f"{value:.15g}" if isinstance(value, float) else "" if value is None else str(value)
