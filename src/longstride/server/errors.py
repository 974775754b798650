"""A failed request, before a protocol gives it a shape."""

import logging

from longstride.errors import GenerationError, LongstrideError, RequestError

_log = logging.getLogger("longstride")


class ApiError(LongstrideError):
    def __init__(
        self, message: str, status: int = 400, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code

    @classmethod
    def wrapping(cls, error: Exception) -> "ApiError":
        """Failures that are not the client's doing are logged here."""
        if isinstance(error, ApiError):
            return error
        if isinstance(error, RequestError):
            return cls(str(error), param=error.param)
        if isinstance(error, GenerationError):
            _log.error("%s", error, exc_info=error.__cause__)
            return cls(str(error), 500)
        _log.error("A request failed.", exc_info=error)
        return cls("The server failed on this request. Its log has the cause.", 500)
