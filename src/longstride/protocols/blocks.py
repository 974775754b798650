"""A reply that streams its one choice as a series of parts, each opened, filled and closed."""

from abc import abstractmethod

from longstride.protocols.fields import Json
from longstride.protocols.reply import Part, Reply
from longstride.server.backend import Arguments, CallEnded, Event, Finished, Text, Thought


class BlocksReply(Reply):
    _open: Part | None = None
    _opened = 0

    @abstractmethod
    def opened(self, place: int, part: Part) -> list[Json]: ...

    @abstractmethod
    def added(self, place: int, part: Part, text: str) -> list[Json]: ...

    @abstractmethod
    def closed(self, place: int, part: Part) -> list[Json]: ...

    def chunks(self, event: Event) -> list[Json]:
        parts, chunks = self.choices[0].parts, []
        if self._opened < len(parts):
            chunks += self._close()
            self._open = parts[self._opened]
            chunks += self.opened(self._opened, self._open)
            self._opened += 1
        if isinstance(event, CallEnded | Finished):
            chunks += self._close()
        elif isinstance(event, Text | Thought | Arguments):
            part = self._open
            if part is not None and (event.text or part.kind == "text"):  # empty text may bring logprobs
                chunks += self.added(self._opened - 1, part, event.text)
        return chunks

    def _close(self) -> list[Json]:
        part, self._open = self._open, None
        return [] if part is None else self.closed(self._opened - 1, part)
