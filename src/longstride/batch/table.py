"""Writes results as a spreadsheet, in which no cell can act as a formula.

A table is replaced only while it is as we wrote it. A hidden file beside it holds its digest, so neither
someone else's file nor a table that has been edited since is lost.
"""

import csv
import hashlib
import math
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import date, time, timedelta
from itertools import chain
from pathlib import Path
from typing import Any

from longstride.batch.table_items import cell_text
from longstride.batch.template import as_text
from longstride.errors import LongstrideError, OptionError

# Excel's limits.
_MAX_ROWS, _MAX_COLUMNS, _MAX_CELL_UNITS = 1_048_576, 16_384, 32_767
_MAX_WHOLE_NUMBER = 999_999_999_999_999
_CUT = "… [cut to fit a cell]"

_NUMBER = re.compile(r"[-+]?\d[\d.,]*([eE][-+]?\d+)?%?", re.ASCII)
# Where a CSV's text needs an apostrophe: before a sign that opens a cell. And Excel, in regions where it
# expects semicolons, starts a cell after each one and after each line break. There it goes before =,
# a call and a cell's address, which leaves the dashes of a list alone.
_FORMULA = re.compile(
    r"\A(?=[\t\r]|\s*[-+=@－＋＝＠])"
    r"""|(?<=[;\r\n])(?=[ "]*(= *[^=>\s]|[-+@]([^;\r\n]*?\w[(|]|\$?[A-Za-z]{1,3}\$?\d)))"""
)
_NOT_TEXT = re.compile("[\0\ud800-\udfff\ufffe\uffff]")
_ESCAPED_IN_XLSX = re.compile(r"[\x01-\x08\x0b-\x1f]|_(?=x[0-9A-Fa-f]{4}_)")


class Table:
    def __init__(self, path: Path, others: Iterable[Path]) -> None:
        """Checks at once that the table can be written. `others` are the job's other files."""
        self._name, self._path = str(path), Path(os.path.realpath(path))
        self._is_xlsx = path.suffix.lower() == ".xlsx"
        if not self._is_xlsx and path.suffix.lower() != ".csv":
            raise OptionError(f"--table must end in .csv or .xlsx, not {path}.")
        if any(self._path == Path(os.path.realpath(other)) for other in others):
            raise OptionError(f"--table needs a file of its own, and {path} is the input or the output.")
        if not os.access(self._path.parent, os.W_OK | os.X_OK):
            raise OptionError(f"Cannot write {path}: its folder is missing or read-only.")
        self._digests = self._path.with_name(f".{self._path.name}.longstride")
        with self._explained():
            self._check_ours()

    def check_size(self, rows: int, columns: int) -> None:
        if self._is_xlsx and (rows >= _MAX_ROWS or columns > _MAX_COLUMNS):
            raise OptionError(
                f"A sheet holds {_MAX_ROWS - 1:,} rows of {_MAX_COLUMNS:,} columns, and {self._name} "
                f"would have {rows:,} of {columns:,}. Give --table a .csv file."
            )

    def write(self, names: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        """Writes the table under another name, and then renames it, so it is whole at every moment."""
        draft = self._path.with_name(f".{self._path.name}.{os.getpid()}.tmp")
        with self._explained():
            try:
                draft.touch()
                if self._path.exists():
                    shutil.copymode(self._path, draft)
                (_write_xlsx if self._is_xlsx else _write_csv)(draft, names, rows)
                _sync(draft)
                self._check_ours()
                with self._digests.open("a") as digests:  # the old stays, in case no renaming comes
                    digests.write(f"{_digest(draft)}\n")
                _sync(self._digests)
                draft.replace(self._path)
            finally:
                draft.unlink(missing_ok=True)

    def _check_ours(self) -> None:
        if not self._path.exists():
            return
        if not (self._path.is_file() and self._digests.exists()):
            raise OptionError(
                f"{self._name} exists, and longstride batch did not write it. Choose another --table."
            )
        if _digest(self._path).encode() not in self._digests.read_bytes().split():
            raise OptionError(
                f"{self._name} has changed since longstride batch wrote it. Choose another --table."
            )

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise LongstrideError(f"Cannot write {self._name}: {error.strerror}.") from error


def _write_csv(path: Path, names: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Excel takes a file for UTF-8 only if it has the mark. Quotes hold in whatever a reader splits at."""
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_ALL)
        for row in chain([names], rows):
            writer.writerow(_defused(_text(value)) for value in row)


def _defused(text: str) -> str:
    return text if _NUMBER.fullmatch(text) else _FORMULA.sub("'", text)


def _write_xlsx(path: Path, names: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from openpyxl import Workbook  # slow to import
    from openpyxl.cell import WriteOnlyCell
    from openpyxl.styles import Font
    from openpyxl.utils import get_column_letter

    book = Workbook(write_only=True)
    sheet = book.create_sheet("Results")
    sheet.freeze_panes = "A2"
    for number in range(1, len(names) + 1):
        sheet.column_dimensions[get_column_letter(number)].width = 20  # a date shows as #### in less

    def cell(value: object, font: Font | None = None) -> object:
        if isinstance(value, date | time | timedelta) or _is_exact_number(value):
            return value
        if not (text := _text(value)):
            return None
        made: Any = WriteOnlyCell(sheet)
        # Set past the library's conversions, which make a formula of "=1" and an error of "#N/A".
        made._value = _ESCAPED_IN_XLSX.sub(lambda match: f"_x{ord(match[0]):04X}_", _fitted(text))
        made.data_type = "s"
        made.number_format = "@"  # so that it is still text after an edit
        if font:
            made.font = font
        return made

    sheet.append([cell(name, Font(name="Calibri", size=11, bold=True)) for name in names])
    for row in rows:
        sheet.append(list(map(cell, row)))
    book.save(path)


def _text(value: object) -> str:
    text = cell_text(value) if isinstance(value, date | time | timedelta) else as_text(value)
    return _NOT_TEXT.sub("\ufffd", text)


def _is_exact_number(value: object) -> bool:
    if isinstance(value, int):
        return abs(value) <= _MAX_WHOLE_NUMBER
    return isinstance(value, float) and math.isfinite(value)


def _fitted(text: str) -> str:
    """Cuts text to a cell's limit, which Excel counts in UTF-16."""
    units = text.encode("utf-16-le")
    if len(units) <= 2 * _MAX_CELL_UNITS:
        return text
    return units[: 2 * (_MAX_CELL_UNITS - len(_CUT))].decode("utf-16-le", "ignore") + _CUT


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _sync(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
