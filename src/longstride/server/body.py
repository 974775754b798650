"""Reads a request's body as JSON, within the limits on size and nesting."""

import json
import math
from typing import Any, NoReturn

from starlette.requests import Request

from longstride.server import limits
from longstride.server.errors import ApiError
from longstride.text.messages import check_text


async def read_body(request: Request) -> bytearray:
    declared = request.headers.get("content-length", "")
    _check_size(int(declared) if declared.isdecimal() else 0)
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        _check_size(len(body))
    return body


def parse_json(body: bytearray) -> dict[str, Any]:
    try:
        data = json.loads(body.decode("utf-8-sig"), parse_constant=_refuse_constant)
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        raise ApiError(f"The body is not valid JSON: {error}.") from None
    if not isinstance(data, dict):
        raise ApiError("The body must be a JSON object.")
    for name, value in data.items():
        _check_value(value, check_text(name, "a field's name"), depth=2)
    return data


def _check_size(size: int) -> None:
    if size > limits.BODY_BYTES:
        raise ApiError(f"The body is over the limit of {limits.BODY_BYTES} bytes.", 413)


def _check_value(value: object, field: str, depth: int) -> None:
    if isinstance(value, str):
        check_text(value, field)
    elif isinstance(value, float) and math.isinf(value):  # as 1e999 is read; no reply could repeat it
        raise ApiError(f"A number in {field} is too large.", param=field)
    elif isinstance(value, list | dict):
        if depth > limits.NESTING:
            raise _too_deep()
        for item in value if isinstance(value, list) else (*value, *value.values()):
            _check_value(item, field, depth + 1)


def _too_deep() -> ApiError:
    return ApiError(f"The body is nested more than {limits.NESTING} levels deep.")


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")
