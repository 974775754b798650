"""What the front asks of a replica, and keeps so that it can ask another."""

from dataclasses import replace
from typing import Any

from longstride.server.backend import Finished, Query
from longstride.server.local.progress import Bookmark, Progress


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


class Generation(Job):
    def __init__(self, query: Query, marks: list[int]) -> None:
        super().__init__("follow", query, marks)
        self.unfinished = query.choices
        self._bookmark: Bookmark | None = None

    def call(self) -> tuple[Any, ...]:
        return *super().call(), self._bookmark

    def record(self, result: Progress) -> bool:
        if result.opening:  # every replica opens, but the client hears only the first
            is_first = self._bookmark is None
            self._bookmark = self._bookmark or Bookmark(result.opening)
            return is_first
        assert self._bookmark is not None
        places = self._bookmark.places
        for index, place in result.places.items():
            tokens = places[index].tokens if index in places else []
            tokens += place.tokens
            places[index] = replace(place, tokens=tokens)
        for event in result.events:
            if isinstance(event, Finished):
                places.pop(event.index, None)
                self._bookmark.finished.add(event.index)
                self.unfinished -= 1
        return True
