"""The errors that users see. Each message is one sentence or two, and names the cause."""

import copy
from typing import Any, Self


class LongstrideError(Exception):
    """Base of every error that Longstride raises on purpose.

    `param` names the field, where one is at fault. `code` names the kind of fault, where a caller may act on
    it: no code reads or edits a message.
    """

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


class ModelError(LongstrideError):
    """A model cannot be found, read or run."""


class OptionError(LongstrideError, ValueError):
    """An engine option is invalid, or asks for more than this machine has."""


class RequestError(LongstrideError, ValueError):
    """A prompt or a sampling parameter is invalid."""

    place = ""  # which of several prompts or lines it is in

    def renamed(self, param: str) -> Self:
        """A copy that blames the field under the name that the caller knows it by."""
        other = copy.copy(self)
        other.param = param
        return other

    def located(self, place: str) -> Self:
        other = copy.copy(self)
        other.place = f"{place}: {self.place}"
        return other

    def __str__(self) -> str:
        return self.place + super().__str__()


class FieldError(RequestError):
    """A RequestError whose message names its field. It is worded last, so it follows a renaming."""

    def __init__(self, before: str, param: str, after: str, code: str | None = None) -> None:
        super().__init__("", param, code)
        self.args = before, param, after

    def __str__(self) -> str:
        return f"{self.place}{self.args[0]}{self.param}{self.args[2]}"


class ContextError(RequestError):
    """A prompt leaves no room in the context. Each protocol words this as its clients look for it."""

    def __init__(self, tokens: int, context: int, advice: str) -> None:
        super().__init__("", "prompt", "context_length_exceeded")
        self.args = tokens, context, advice

    def __str__(self) -> str:
        tokens, context, advice = self.args
        problem = (
            "but the context holds"
            if tokens > context
            else "which leaves no room for an answer in a context of"
        )
        return f"{self.place}The prompt has {tokens} tokens, {problem} {context}.{advice}"


class GenerationError(LongstrideError):
    """A valid request failed while it ran.

    From a call with several results, `results` holds those that did finish, and None for the others.
    """

    def __init__(self, message: str, code: str | None = None) -> None:
        super().__init__(message, code=code)
        self.results: list[Any] = []

    @classmethod
    def closed(cls) -> "GenerationError":
        return cls("The LLM was closed.", "closed")

    @classmethod
    def wrapping(cls, error: BaseException) -> "GenerationError":
        if isinstance(error, GenerationError):
            return error
        cause = "the machine ran out of memory" if isinstance(error, MemoryError) else repr(error)
        wrapped = cls(str(error) if isinstance(error, ModelError) else f"Generation failed: {cause}.")
        wrapped.__cause__ = error
        return wrapped
