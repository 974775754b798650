"""The input, read any number of times and never held in memory."""

import io
import pickle
import re
import shutil
import sys
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from longstride.batch.csv_items import csv_header, read_csv
from longstride.batch.items import NAME_THE_ENCODING, Item, is_blank
from longstride.batch.json_items import read_json
from longstride.batch.table_items import Columns
from longstride.batch.template import Template
from longstride.batch.xlsx_items import read_xlsx
from longstride.charsets import has_bad_bytes, open_text
from longstride.errors import OptionError, RequestError

_HEAD = 1 << 16
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TSV_SUFFIXES = (".tsv", ".tab")
_CSV_SUFFIXES = (".csv", *_TSV_SUFFIXES)
_OBJECT_LINE = re.compile(r'^\{ *"[^"\n]+" *:', re.MULTILINE)
_PROMPT_COLUMN = Template("{prompt}")
_OTHER_KINDS = "Save any other kind of file, such as .xls or .gz, as CSV, JSON or .xlsx."


@dataclass(frozen=True)
class InputFile:
    """A file, or - for standard input, with what settles how it is read."""

    path: Path
    encoding: str | None = None
    delimiter: str | None = None
    quotes: bool | None = None
    sheet: str | None = None

    def __post_init__(self) -> None:
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '"\r\n'):
            raise OptionError(f"--delimiter must be one character, or tab, not {self.delimiter!r}.")
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding or "utf-8")
        except LookupError:
            raise OptionError(f"--encoding {self.encoding} is not known. Try cp1252 or utf-16.") from None


class Source:
    """The input, read from a copy in `scratch` so that a pipe will do and no edit reaches a running job."""

    def __init__(
        self,
        given: InputFile | Iterable[Item],
        scratch: Callable[[], io.BufferedRandom],
        template: Template | None,
        format_1: bool = False,
    ) -> None:
        self.template = template  # a table always gets one: its cells are never a request's fields
        self.columns: Columns | None = None  # a table's
        self.text: io.TextIOWrapper | None = None
        self._read: Callable[[], Iterator[Item]]
        if not isinstance(given, InputFile):
            self.name, self._read = "The input", _kept(given, scratch())
            return
        self.name = "Standard input" if str(given.path) == "-" else str(given.path)
        copy = _copy(given.path, scratch())
        with self._explained():
            if zipfile.is_zipfile(copy):
                self._open_workbook(given, copy, scratch())
            else:
                copy.seek(0)
                self._open_text(given, open_text(copy, given.encoding), format_1)

    def items(self) -> Iterator[Item]:
        with self._explained():
            if self.text:
                self.text.seek(0)
            yield from self._read()

    def _open_workbook(self, given: InputFile, copy: io.BufferedRandom, scratch: io.BufferedRandom) -> None:
        self.template = self.template or _PROMPT_COLUMN
        try:
            columns, items = read_xlsx(copy, self.template, given.sheet)
            self.columns, self._read = columns, _kept(items, scratch)
        except RequestError:
            raise
        except Exception as error:  # a damaged workbook fails in many ways
            if isinstance(error, OSError) and error.errno:
                raise
            raise RequestError(f"It is a zip archive, but no workbook ({error}). {_OTHER_KINDS}") from error

    def _open_text(self, given: InputFile, text: io.TextIOWrapper, format_1: bool) -> None:
        self.text, head, suffix = text, text.read(_HEAD), given.path.suffix.lower()
        self._read = lambda: read_json(text, head)
        by_content = suffix not in _CSV_SUFFIXES and not given.delimiter
        if suffix in _JSON_SUFFIXES or is_blank(head) or (by_content and head.lstrip()[0] in "{["):
            return
        template = self.template or _PROMPT_COLUMN
        try:
            header = csv_header(head, template, given.delimiter, suffix in _TSV_SUFFIXES)
        except RequestError as error:
            if by_content and _OBJECT_LINE.search(head):  # JSON Lines whose first line is a bad one
                return
            if "\0" in head:
                raise RequestError(f"It is not UTF-8 text. {NAME_THE_ENCODING} {_OTHER_KINDS}") from None
            if has_bad_bytes(head):
                raise RequestError(f"{error} It is not UTF-8 text. {NAME_THE_ENCODING}") from None
            if self.template:
                raise
            raise RequestError(
                "It is not JSON Lines. As a table, it needs a --template, as in 'Summarise: {text}', or else "
                "one column named prompt."
            ) from None
        columns = Columns(header, template)
        self.template, self.columns = template, columns
        self._read = lambda: read_csv(text, header, columns, given.quotes, format_1)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except RequestError as error:
            raise error.located(self.name) from error.__cause__
        except UnicodeError as error:
            raise RequestError(f"{self.name} cannot be decoded ({error}). {NAME_THE_ENCODING}") from error


def _copy(path: Path, scratch: io.BufferedRandom) -> io.BufferedRandom:
    with ExitStack() as stack:
        try:
            file = sys.stdin.buffer if str(path) == "-" else stack.enter_context(path.open("rb"))
        except OSError as error:
            raise RequestError(f"Cannot read {path}: {error.strerror}.") from error
        shutil.copyfileobj(file, scratch)
    return scratch


def _kept(items: Iterable[Item], scratch: io.BufferedRandom) -> Callable[[], Iterator[Item]]:
    """Stores items that are slow to make, or can be made only once, and returns their reader."""
    for item in items:
        pickle.dump(item, scratch)

    def read() -> Iterator[Item]:
        scratch.seek(0)
        with suppress(EOFError):
            while True:
                yield pickle.load(scratch)

    return read
