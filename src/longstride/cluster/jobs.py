"""What the front asks of a replica, and keeps so that it can ask another."""

from typing import Any

from longstride.session.backend import ResumeState
from longstride.session.events import Piece, Started
from longstride.session.query import Query


class Job:
    """A call with one result, which can simply be made again."""

    def __init__(self, method: str, subject: object, marks: list[int] | None = None) -> None:
        self.marks = marks or []
        self.replica: str | None = None  # that had it last
        self.unfinished = 1
        self._call = method, subject

    def call(self) -> tuple[Any, ...]:
        """Returns the method and the arguments that do what is left."""
        return self._call

    def record(self, result: Any) -> bool:
        """Records a result, and returns whether it is new."""
        self.unfinished = 0
        return True

    def is_only_progress(self, result: Any) -> bool:
        """Whether a result tells of work that another replica would have to do again."""
        return False

    def events(self, result: Any) -> list[Any]:
        return [result]


class GenerationJob(Job):
    def __init__(self, query: Query, marks: list[int]) -> None:
        super().__init__("generate", query, marks)
        self.unfinished = query.choices
        self._resume: ResumeState | None = None

    def call(self) -> tuple[Any, ...]:
        return *super().call(), self._resume

    def record(self, result: Started | list[Piece]) -> bool:
        if isinstance(result, Started):  # every replica starts, but the client hears only the first
            is_first = self._resume is None
            self._resume = self._resume or ResumeState(result)
            return is_first
        assert self._resume is not None
        for piece in result:
            self._resume.record(piece)
            self.unfinished -= piece.completion is not None
        return True

    def is_only_progress(self, result: Started | list[Piece]) -> bool:
        return isinstance(result, list) and all(piece.prompt_read is not None for piece in result)

    def events(self, result: Started | list[Piece]) -> list[Any]:
        return [result] if isinstance(result, Started) else result
