"""The input file, read any number of times and never held in memory."""

import hashlib
import io
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO

from longstride.batch.items import MARK_BAD_BYTES, Item
from longstride.batch.json_items import read_json
from longstride.batch.table_items import has_header, read_table
from longstride.batch.template import Template
from longstride.charsets import find_encoding, nul_error
from longstride.errors import RequestError

_HEAD = 1 << 16
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TABLE_SUFFIXES = (".csv", ".tsv", ".tab")
_OBJECT_LINE = re.compile(r'^\{ *"[^"\n]+" *:', re.MULTILINE)
_PROMPT_COLUMN = Template("{prompt}")


class Source:
    """The input, read from a copy in `scratch` so that a pipe will do and no edit reaches a running job."""

    def __init__(self, path: Path, scratch: IO[bytes], template: Template | None) -> None:
        self.name = "Standard input" if str(path) == "-" else str(path)
        self._template = template
        with ExitStack() as stack:
            try:
                file = sys.stdin.buffer if str(path) == "-" else stack.enter_context(path.open("rb"))
            except OSError as error:
                raise RequestError(f"Cannot read {path}: {error.strerror}.") from error
            shutil.copyfileobj(file, scratch)
        scratch.seek(0)
        encoding = find_encoding(scratch.read(_HEAD), self.name)
        self._text = io.TextIOWrapper(scratch, encoding.replace("utf-8", "utf-8-sig"), MARK_BAD_BYTES)
        self._text.seek(0)
        self._head = self._text.read(_HEAD)
        if "\0" in self._head[:2] or self._head.count("\0") * 8 > len(self._head):
            raise nul_error(self.name)
        suffix = path.suffix.lower()
        self._is_json = suffix in _JSON_SUFFIXES or (
            suffix not in _TABLE_SUFFIXES and self._looks_like_json()
        )

    def _looks_like_json(self) -> bool:
        """Whether the input is JSON, even if its first lines are bad ones."""
        return self._head.lstrip().startswith(("{", "[")) or (
            _OBJECT_LINE.search(self._head) is not None
            and not has_header(self._head, self._template or _PROMPT_COLUMN)
        )

    def items(self) -> Iterator[Item]:
        self._text.seek(0)
        if self._is_json:
            yield from read_json(self._text, self._head, self.name)
            return
        try:
            yield from read_table(self._text, self._head, self.name, self._template or _PROMPT_COLUMN)
        except RequestError as error:
            if self._template:
                raise
            raise RequestError(
                f"{self.name} is not JSON Lines. As a table, it needs a --template, as in "
                "'Summarise: {text}', or else one column named prompt."
            ) from error

    @property
    def template(self) -> Template | None:
        """Returns the prompt's template. A table always has one: its cells are never a request's fields."""
        return self._template or (None if self._is_json else _PROMPT_COLUMN)

    def digest(self) -> str:
        """Returns a digest of the text that does not depend on its encoding or line ends."""
        self._text.seek(0)
        digest = hashlib.sha256()
        while chunk := self._text.read(_HEAD):
            digest.update(chunk.encode(errors="surrogatepass"))
        return digest.hexdigest()
