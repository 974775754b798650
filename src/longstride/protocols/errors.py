"""Each vendor's shape for an error."""

from longstride.protocols.fields import Json
from longstride.server.errors import ApiError

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_OPENAI_TYPES = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}


def error_body(path: str, error: ApiError) -> Json:
    return anthropic_error(error) if path.startswith("/v1/messages") else openai_error(error)


def openai_error(error: ApiError) -> Json:
    kind = _OPENAI_TYPES.get(error.status, "invalid_request_error")
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


def anthropic_error(error: ApiError) -> Json:
    kind = _ANTHROPIC_TYPES.get(error.status, "invalid_request_error")
    # This shape has no code, so clients know by Anthropic's own words when to shorten a conversation.
    opening = "prompt is too long: " if error.code == "context_length_exceeded" else ""
    return {"type": "error", "error": {"type": kind, "message": f"{opening}{error}"}}
