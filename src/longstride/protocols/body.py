"""Reads a request's body as JSON, within the limit on nesting."""

import json
import math
import re
from typing import Any, NoReturn

from longstride.errors import FieldError, RequestError
from longstride.protocols import limits
from longstride.text.messages import check_text, map_strings, mend, shallow

# An agent sends these again with every turn. So a split surrogate pair or very deep data in them is mended.
HISTORY_FIELDS = ("messages", "input", "system", "instructions", "tools")
_HISTORY_DEPTH = (
    90  # past SHOWN_DEPTH wherever a schema stands, so the session still sees that it is too deep
)
# A string, or Ollama's list of them, under a key that pictures have. It ends at the first escaped quote.
_STRING = rb'\s*+"[^"]*+(?<!\\)"'
_PICTURES = re.compile(
    rb'"(?:url|image_url|image|data|base64)"\s*+:%b|"images"\s*+:\s*+\[(?:%b\s*+,?)++' % (_STRING, _STRING)
)
_MIN_BYTES_PER_QUOTE = 256  # so that a mass of short strings does not count


def picture_bytes(body: bytes | bytearray) -> int:
    """Counts the bytes of JSON that are long strings where pictures go, without parsing it.

    The rest has a lower limit, since parsing and tokenising it take many times its size in memory.
    """
    spans = (match.span() for match in _PICTURES.finditer(body))
    return sum(
        end - start
        for start, end in spans
        if end - start > _MIN_BYTES_PER_QUOTE * body.count(b'"', start, end)
    )


def parse_json(body: bytes | bytearray) -> dict[str, Any]:
    try:
        data = json.loads(body.decode("utf-8-sig"), parse_constant=_refuse_constant)
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        raise RequestError(f"The body is not valid JSON: {error}.") from None
    if not isinstance(data, dict):
        raise RequestError("The body must be a JSON object.")
    for name, value in data.items():
        if name in HISTORY_FIELDS:
            data[name] = value = mended(value, name)
        _check_value(value, check_text(name, "a field's name"), depth=2)
    return data


def mended(value: object, field: str) -> Any:
    """A copy of one of the HISTORY_FIELDS that is safe to go through."""
    try:
        return map_strings(shallow(value, _HISTORY_DEPTH), mend, field)
    except RequestError:
        raise
    except (RecursionError, TypeError, ValueError):  # from Python, it may be circular, or not JSON
        raise FieldError("", field, " is nested too deeply to be read.") from None


def _check_value(value: object, field: str, depth: int) -> None:
    if isinstance(value, str):
        check_text(value, field)
    elif isinstance(value, float) and math.isinf(value):  # as 1e999 is read; no reply could repeat it
        raise RequestError(f"A number in {field} is too large.", field)
    elif isinstance(value, list | dict):
        if depth > limits.NESTING and field not in HISTORY_FIELDS:
            raise _too_deep()
        for item in value if isinstance(value, list) else (*value, *value.values()):
            _check_value(item, field, depth + 1)


def _too_deep() -> RequestError:
    return RequestError(f"The body is nested more than {limits.NESTING} levels deep.")


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")
