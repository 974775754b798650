"""The errors that users see. Each message is one sentence or two, and names the cause."""

from typing import Any


class LongstrideError(Exception):
    """Base of every error that Longstride raises on purpose."""


class ModelError(LongstrideError):
    """A model cannot be found, read or run."""


class OptionError(LongstrideError, ValueError):
    """An engine option is invalid, or asks for more than this machine has."""


class RequestError(LongstrideError, ValueError):
    """A prompt or a sampling parameter is invalid. `param` names the field, where one is at fault."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class GenerationError(LongstrideError):
    """A valid request failed while it ran.

    From a call with several results, `results` holds those that did finish, and None for the others.
    """

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.results: list[Any] = []

    @classmethod
    def wrapping(cls, error: BaseException) -> "GenerationError":
        if isinstance(error, GenerationError):
            return error
        cause = "the machine ran out of memory" if isinstance(error, MemoryError) else repr(error)
        wrapped = cls(f"Generation failed: {cause}.")
        wrapped.__cause__ = error
        return wrapped
