"""A failed request's HTTP status, and each vendor's shape for it."""

import logging
from typing import Any

from longstride.errors import ContextError, GenerationError, LongstrideError, RequestError
from longstride.sampling.sampler import NothingAllowedError

_log = logging.getLogger("longstride")

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_OPENAI_TYPES = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}


class ApiError(LongstrideError):
    """An error as a client is told of it."""

    def __init__(
        self, message: str, status: int = 400, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message, param, code)
        self.status = status
        self.overflow: ContextError | None = None
        self.may_quote = False  # whether the message may repeat some of the request's body
        self.place = ""  # the message's first words, if they say which of several prompts is at fault

    @classmethod
    def wrapping(cls, error: Exception) -> "ApiError":
        """Gives any error its status. Failures that are not the client's doing are logged here."""
        if isinstance(error, ApiError):
            return error
        if isinstance(error, RequestError | NothingAllowedError):  # a retry would fail as well
            wrapped = cls(str(error), param=error.param, code=error.code)
            wrapped.overflow = error if isinstance(error, ContextError) else None
            wrapped.may_quote = wrapped.overflow is None
            wrapped.place = error.place if isinstance(error, RequestError) else ""
            return wrapped
        if isinstance(error, LongstrideError) and error.code == "closed":
            return cls("The server is shutting down.", 503)
        if isinstance(error, GenerationError):
            _log.error("%s", error, exc_info=error.__cause__)
            wrapped = cls(str(error), 500)
            wrapped.may_quote = True
            return wrapped
        _log.error("A request failed.", exc_info=error)
        return cls("The server failed on this request. Its log has the cause.", 500)


def error_body(path: str, error: ApiError) -> dict[str, Any]:
    if path.startswith("/api/"):
        return ollama_error(error)
    return anthropic_error(error) if path.removeprefix("/v1").startswith("/messages") else openai_error(error)


def ollama_error(error: ApiError) -> dict[str, Any]:
    return {"error": str(error)}


def openai_error(error: ApiError) -> dict[str, Any]:
    kind = _OPENAI_TYPES.get(error.status, "invalid_request_error")
    message = str(error)
    # Frameworks read only the message: litellm looks for OpenAI's opening words, and LangChain for the code.
    if overflow := error.overflow:
        message = (
            f"This model's maximum context length is {overflow.args[1]} tokens. {message} ({error.code})"
        )
    return {"error": {"message": message, "type": kind, "param": error.param, "code": error.code}}


def anthropic_error(error: ApiError) -> dict[str, Any]:
    kind = _ANTHROPIC_TYPES.get(error.status, "invalid_request_error")
    message = str(error)
    if overflow := error.overflow:  # this shape has no code, so clients read the numbers from these words
        tokens, context, advice = overflow.args
        message = f"prompt is too long: {tokens} tokens > {min(context, tokens - 1)} maximum" + (
            advice and f".{advice}"
        )
    return {"type": "error", "error": {"type": kind, "message": message}}
