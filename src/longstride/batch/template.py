"""Makes a prompt from an item's fields. It is plain replacement: nothing in either is ever evaluated."""

import json
import math
import re
import reprlib
import unicodedata
from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import Any

from longstride.errors import RequestError

_NAME = r" *[^\W\d][\w -]*"
_BRACES = re.compile(rf"\{{(?P<escaped>\{{{_NAME}\}})\}}|\{{(?P<name>[^{{}}\n]+)\}}")
_MAX_LISTED = 12


class Template:
    """A prompt in which `{name}` is a field and `{{name}}` the text `{name}`. Other braces are text."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._names = [match["name"] for match in _BRACES.finditer(text) if match["name"]]
        if not self._names:
            raise RequestError("--template names no column. Put one in braces, as in 'Summarise: {text}'.")

    def fields_used(self, fields: Collection[str], kind: str) -> dict[str, str]:
        """Returns the field for each name. A plain word that matches none is taken for a slip, not text."""
        used = {}
        for name in self._names:
            if (found := find_field(name, fields)) is not None:
                used[name] = found
            elif re.fullmatch(_NAME, name):
                raise RequestError(f"There is no {kind} {name!r} for the template, {_among(fields)}.")
        if not used:
            raise RequestError(f"--template names no {kind}, {_among(fields)}.")
        return used

    def fill(self, fields: Mapping[str, Any]) -> str:
        values = {name: _as_text(fields[key]) for name, key in self.fields_used(fields, "field").items()}
        return _BRACES.sub(lambda match: match["escaped"] or values.get(match["name"], match[0]), self._text)


def find_field(name: str, fields: Collection[str]) -> str | None:
    """Finds the field of exactly that name, or else the one that differs in case, spaces, `_` or `-`."""
    found = [key for key in fields if key == name] or [key for key in fields if _fold(key) == _fold(name)]
    if len(found) > 1:
        raise RequestError(f"The name {name!r} fits both {found[0]!r} and {found[1]!r}. Rename one of them.")
    return found[0] if found and _fold(name) else None


def _fold(name: str) -> str:
    return _fold_short(name) if len(name) < 256 else name


@lru_cache(4096)
def _fold_short(name: str) -> str:
    return re.sub(r"[\s_\ufeff\u200b-]", "", unicodedata.normalize("NFKC", name).casefold())


def _as_text(value: object) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):  # how empty cells are exported
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _among(fields: Collection[str]) -> str:
    names = [reprlib.repr(name) for name in fields if name]
    more = " and more" if len(names) > _MAX_LISTED else ""
    return f"among {', '.join(names[:_MAX_LISTED])}{more}" if names else "nor any other"
