"""Reads the table in an Excel workbook."""

import re
import warnings
from collections.abc import Iterator
from itertools import islice
from typing import IO, Any

from longstride.batch.items import Item
from longstride.batch.table_items import MAX_TITLE_ROWS, Columns, Header, find_header
from longstride.batch.template import Template
from longstride.errors import RequestError

_ESCAPED_CONTROL = re.compile(r"_x(00[01][0-9A-F])_")


def read_xlsx(file: IO[bytes], template: Template, name: str | None) -> tuple[Columns, Iterator[Item]]:
    """Reads the sheet called `name`, or else the one visible sheet that has the template's columns."""
    from openpyxl import load_workbook  # slow to import

    warnings.filterwarnings("ignore", module="openpyxl")  # of styles and extensions, which we do not read
    book = load_workbook(file, read_only=True)
    sheets = [s for s in book.worksheets if (s.title == name if name else s.sheet_state == "visible")]
    found, refusals = [], []
    for sheet in sheets:
        headers = (Header(list(map(_value, row)), n) for n, row in enumerate(_rows(sheet), 1))
        if top := list(islice(([header] for header in headers if header.width), MAX_TITLE_ROWS)):
            try:
                found.append((sheet, find_header(top, template)))
            except RequestError as error:
                refusals.append(error.located(f"Sheet {sheet.title!r}"))
    if not found:
        wanted = (
            f"no sheet {name!r}, among {', '.join(book.sheetnames)}" if name and not sheets else "no rows"
        )
        raise refusals[0] if refusals else RequestError(f"It has {wanted}.")
    if len(found) > 1:
        titles = " and ".join(repr(sheet.title) for sheet, _ in found)
        raise RequestError(f"The sheets {titles} have the template's columns. Choose one with --sheet.")
    [(sheet, header)] = found
    columns = Columns(header, template)

    def results() -> Iterator[tuple[int, Any]]:
        """Yields the rows again, with the values that Excel saved for their formulas."""
        yield from enumerate(_rows(load_workbook(file, read_only=True, data_only=True)[sheet.title]), 1)

    def items() -> Iterator[Item]:
        computed = results()
        for number, row in islice(enumerate(_rows(sheet), 1), header.line, None):
            if formulas := [n for n, cell in enumerate(row) if cell.data_type == "f"]:
                row = next(cells for other, cells in computed if other == number)
                if any(row[n].value is None and row[n].data_type == "n" for n in formulas):
                    raise RequestError(
                        f"Line {number}: A formula has no saved value. Open the file in Excel, and save it."
                    )
            if item := columns.item(number, list(map(_value, row))):
                yield item

    return columns, items()


def _rows(sheet: Any) -> Any:
    sheet.reset_dimensions()  # some programs write a wrong size, which would hide rows
    return sheet.iter_rows()


def _value(cell: Any) -> object:
    value = cell.value
    if isinstance(value, str):
        text = _ESCAPED_CONTROL.sub(lambda match: chr(int(match[1], 16)), value)
        return text.replace("\r\n", "\n")
    if type(value) is int and re.fullmatch("00+", cell.number_format):  # as 007 is often kept
        return str(value).zfill(len(cell.number_format))
    return value
