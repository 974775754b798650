"""One pass over the input, before any time is spent on it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from longstride.batch.identity import InputDigest
from longstride.batch.items import Item
from longstride.batch.requests import has_system_field, read_request
from longstride.batch.source import Source
from longstride.errors import RequestError

_MAX_KEYS = 1 << 15  # more than a sheet holds. Objects that each have keys of their own must not fill memory


@dataclass
class Survey:
    total: int = 0
    unreadable: int = 0
    first_fault: str = ""
    has_prompts: bool = False
    has_system_field: bool = False  # among a template's data, where it may be meant otherwise
    header_line: int | None = None  # a table's, if it has a title above it
    short_line: int | None = None  # of the first row that is read although it lacks its last cells
    digest: str = ""
    columns: list[str] = field(default_factory=list)  # a table's, or the keys of all the objects

    def cells(self, item: Item) -> Sequence[object]:
        return item.cells or [item.fields.get(name) for name in self.columns]


def survey_input(source: Source, raw: bool, system: str | None) -> Survey:
    survey, digest = Survey(), InputDigest()
    keys: dict[str, None] = {}
    for item in source.items():
        survey.total += 1
        digest.add(item)
        if len(keys) < _MAX_KEYS:
            keys |= dict.fromkeys(item.fields)
        if source.template and system != "":
            survey.has_system_field |= has_system_field(item, source.template)
        try:
            survey.has_prompts |= read_request(item, source.template, raw, system).prompt is not None
            survey.short_line = survey.short_line or (item.line if item.is_short else None)
        except RequestError as error:
            survey.unreadable += 1
            survey.first_fault = survey.first_fault or f"Line {item.line}: {error}"
    if survey.unreadable == survey.total:
        usable = " that can be read" if survey.total else ""
        raise RequestError(f"{source.name} holds no requests{usable}. {survey.first_fault}".rstrip())
    survey.digest, survey.columns = str(digest), list(keys)
    if source.columns:
        survey.columns, survey.header_line = source.columns.names, source.columns.header_line
    return survey
