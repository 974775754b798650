"""Finds stop strings in text that arrives in pieces."""

import re
from collections.abc import Sequence

from longstride.errors import RequestError


class StopMatcher:
    """Keeps only a tail shorter than the longest stop, so a piece's cost does not grow with the text."""

    def __init__(self, stops: Sequence[str]) -> None:
        if "" in stops:
            raise RequestError("A stop string cannot be empty.", "stop")
        self._stops = tuple(stops)
        self._first_character = re.compile("|".join({re.escape(stop[0]) for stop in stops}))
        self._held = ""

    def push(self, piece: str, may_stop: bool) -> tuple[str, str | None]:
        """The text that can no longer be part of a stop, and the stop that this piece completed, if any."""
        seen = len(self._held)
        text = self._held + piece
        candidate = self._first_character.search(text)
        if candidate is None:
            return text, None

        if may_stop:
            # A match must end in the new piece. Of two that end together, the longer one wins.
            matches = [
                (start + len(stop), start, stop)
                for stop in self._stops
                if (start := text.find(stop, max(0, seen - len(stop) + 1))) >= 0
            ]
            if matches:
                _, start, stop = min(matches)
                self._held = ""
                return text[:start], stop

        while candidate and not self._may_grow_into_stop(text[candidate.start() :]):
            candidate = self._first_character.search(text, candidate.end())
        safe = candidate.start() if candidate else len(text)
        self._held = text[safe:]
        return text[:safe], None

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _may_grow_into_stop(self, tail: str) -> bool:
        return any(stop.startswith(tail) and stop != tail for stop in self._stops)
