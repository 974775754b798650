"""The errors that users see. Each message is one sentence or two, and names the cause."""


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
    """A valid request failed while it ran."""
