"""A line of the output: OpenAI's batch output object, with fields of ours. docs/batch.md specifies it."""

import json
from dataclasses import dataclass
from typing import Any

from longstride.batch.identity import Identity
from longstride.identity import ARITHMETIC
from longstride.protocols.errors import ApiError, openai_error
from longstride.protocols.fields import Json
from longstride.protocols.reply import new_id

VERSION = 2
VERSION_KEY = "longstride_batch"
OPENING = f'{{"{VERSION_KEY}":'.encode()  # by which even a torn record is known for ours


@dataclass(frozen=True)
class Place:
    """A request's position in the input."""

    index: int
    line: int
    custom_id: str | int | None
    row: str  # the digest of what the input has there


def answered(place: Place, job: Identity, body: Json | list[Json]) -> Json:
    return _record(place, job, _response(200, body), None)


def refused(place: Place, job: Identity, error: ApiError) -> Json:
    body = openai_error(error)
    details = {
        "code": error.code or body["error"]["type"],
        "message": body["error"]["message"],
        "param": error.param,
    }
    return _record(place, job, _response(error.status, body), details)


def unreadable(place: Place, job: Identity, message: str, param: str | None) -> Json:
    return _record(place, job, None, {"code": "invalid_line", "message": message, "param": param})


def encode(record: Json) -> bytes:
    """Encodes a record in ASCII, so that nothing in it can act on a terminal or look like a line's end."""
    return json.dumps(record, separators=(",", ":")).encode() + b"\n"


def is_cut_short(record: Json) -> bool:
    match record.get("response"):
        case {"body": {"status": "incomplete"}}:
            return True
        case {"body": {"choices": [*choices]}}:
            return any(isinstance(c, dict) and c.get("finish_reason") == "length" for c in choices)
    return False


def needs_retry(record: Json) -> bool:
    return record.get("error") is not None or is_cut_short(record)


def answer_of(record: Json) -> tuple[Any, str | None]:
    """Returns the first choice of an answered request, as its text or else its calls, and why it ended."""
    match record["response"]["body"]:
        case {"choices": [{"message": message} as choice, *_]}:
            return message.get("tool_calls") or message["content"], choice["finish_reason"]
        case {"choices": [choice, *_]}:
            return choice["text"], choice["finish_reason"]
        case {"output": [*items]}:
            calls = [item for item in items if "call_id" in item]
            text = "".join(
                part["text"] for item in items if item["type"] == "message" for part in item["content"]
            )
            return calls or text, "length" if is_cut_short(record) else "tool_calls" if calls else "stop"
        case {"data": [{"embedding": vector}]}:
            return vector, None
        case body:
            return body, None


def _response(status: int, body: Json | list[Json]) -> Json:
    return {"status_code": status, "request_id": new_id("req_"), "body": body}


def _record(place: Place, job: Identity, response: Json | None, error: Json | None) -> Json:
    return {
        VERSION_KEY: VERSION,
        "id": new_id("batch_req_"),
        "custom_id": place.custom_id,
        "line": place.line,
        "index": place.index,
        "row": place.row,
        "response": response,
        "error": error and error | {"line": place.line},
        "job": job,
        "arithmetic": ARITHMETIC,
    }
