"""Makes a prompt from an item's fields. It is plain replacement: nothing in either is ever evaluated."""

import difflib
import json
import math
import re
import reprlib
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from longstride.errors import RequestError

_BRACES = re.compile(r"\{\{(?P<doubled>[^{}\n]+)\}\}|\{(?P<name>[^{}\n]+)\}")
# What reads as a column's name, and not as JSON, a list of choices or a format specifier.
_NAME = re.compile(r" *[^\W\d][\w .()\[\]/%#&'?$€£°-]*")
# Format 1 took only words for a name, and had no paths. One job's rows must all be asked alike.
_WORDS = r" *[^\W\d][\w -]*"
_FORMAT_1_BRACES = re.compile(rf"\{{\{{(?P<doubled>{_WORDS})\}}\}}|\{{(?P<name>[^{{}}\n]+)\}}")
_MAX_LISTED = 12


class Template:
    """A prompt in which `{name}` is a field and `{{name}}` the text `{name}`. Other braces are text."""

    def __init__(
        self, text: str, picture_fields: Sequence[str] = (), folder: Path = Path(), format_1: bool = False
    ) -> None:
        """`picture_fields` hold the paths of pictures for the prompt. Relative ones start from `folder`."""
        self._text, self._picture_fields, self.folder = text, picture_fields, folder
        self._braces, self._is_name = (_FORMAT_1_BRACES, _is_words) if format_1 else (_BRACES, _is_name)
        self._names = [match["name"] for match in self._braces.finditer(text) if match["name"]]
        self._depth = 0 if format_1 else max((name.count(".") for name in self._names), default=0)
        if not (self._names or picture_fields):
            raise RequestError("--template names no column. Put one in braces, as in 'Summarise: {text}'.")

    def fields_used(self, fields: Collection[str], kind: str) -> dict[str, str]:
        """Returns the field for each name. What reads as a name and matches none is a slip, and not text."""
        used = {}
        for name in self._names:
            if (found := find_field(name, fields)) is not None:
                used[name] = found
            elif self._is_name(name, fields):
                advice = f"For the text {{{name}}}, write {{{{{name}}}}}."
                raise RequestError(
                    f"There is no {kind} {name!r} for the template, {_among(fields)}. {advice}"
                )
        for name in self._picture_fields:
            if (found := find_field(name, fields)) is None:
                raise RequestError(f"There is no {kind} {name!r} for --image-column, {_among(fields)}.")
            used[name] = found
        if not used:
            raise RequestError(f"--template names no {kind}, {_among(fields)}.")
        return used

    def names(self, field: str) -> bool:
        return any(fold(name) == fold(field) for name in self._names)

    def fill(self, fields: Mapping[str, Any]) -> str:
        if self._depth:
            fields = _with_paths(fields, self._depth)
        values = {name: as_text(fields[key]) for name, key in self.fields_used(fields, "field").items()}

        def replace(match: re.Match[str]) -> str:
            if match["doubled"] and self._is_name(match["doubled"], fields):
                return match[0][1:-1]
            return values.get(match["name"], match[0])

        return self._braces.sub(replace, self._text)

    def pictures(self, fields: Mapping[str, Any]) -> list[str]:
        """Returns an item's pictures. A field may be empty, or in JSON a list, but there must be one."""
        values = [fields.get(find_field(name, fields) or "") for name in self._picture_fields]
        listed = (each for value in values for each in (value if isinstance(value, list) else [value]))
        pictures = [text for each in listed if (text := as_text(each).strip())]
        if values and not pictures:
            raise RequestError(f"It has no picture in {' or '.join(map(repr, self._picture_fields))}.")
        return pictures


def find_field(name: str, fields: Collection[str]) -> str | None:
    """Finds the field of exactly that name, or else the one that differs in case, spaces, `_` or `-`."""
    found = [key for key in fields if key == name] or [key for key in fields if fold(key) == fold(name)]
    if len(found) > 1:
        raise RequestError(f"The name {name!r} fits both {found[0]!r} and {found[1]!r}. Rename one of them.")
    return found[0] if found and fold(name) else None


def fold(name: str) -> str:
    return _fold_short(name) if len(name) < 256 else name


def is_empty(value: object) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))  # how empty cells are exported


def as_text(value: object) -> str:
    return (
        "" if is_empty(value) else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    )


@lru_cache(4096)
def _fold_short(name: str) -> str:
    return re.sub(r"[\s_\ufeff\u200b-]", "", unicodedata.normalize("NFKC", name).casefold())


def _is_name(text: str, fields: Collection[str]) -> bool:
    """Whether text in braces is meant as a name: it has the form of one, or is nearly that of a field."""
    if _NAME.fullmatch(text):
        return True
    is_code = re.match(r"""\s*["']|\w+[:!]\S*$""", text)
    return not is_code and bool(difflib.get_close_matches(fold(text), map(fold, fields), 1, 0.8))


def _is_words(text: str, fields: Collection[str]) -> bool:
    return re.fullmatch(_WORDS, text) is not None


def _with_paths(fields: Mapping[str, Any], depth: int) -> Mapping[str, Any]:
    """Adds the fields of inner objects, under names such as `user.name`."""
    paths = {
        f"{key}.{name}": inner
        for key, value in fields.items()
        if depth and isinstance(value, dict)
        for name, inner in _with_paths(value, depth - 1).items()
    }
    return {**paths, **fields}


def _among(fields: Collection[str]) -> str:
    names = [reprlib.repr(name) for name in fields if name]
    more = " and more" if len(names) > _MAX_LISTED else ""
    return f"among {', '.join(names[:_MAX_LISTED])}{more}" if names else "nor any other"
