"""A reply that streams its one choice as a series of parts, each opened, filled and closed."""

from abc import abstractmethod
from dataclasses import replace

from longstride.protocols.fields import Json
from longstride.protocols.reply import Reply
from longstride.sampling import TokenLogprob
from longstride.session.events import Piece, Started
from longstride.text.parts import Part, Text, ToolCall, join_parts, owner_of


class BlocksReply(Reply):
    def __init__(self, model: str, started: Started) -> None:
        super().__init__(model, started)
        self._closed: list[Part] = []
        self._open: list[Part] = []  # the stretches of the part that is being filled
        self._logprobs: list[TokenLogprob] = []

    @abstractmethod
    def opened(self, place: int, part: Part) -> list[Json]:
        """The chunks that open a part, which has no text yet."""

    @abstractmethod
    def added(self, place: int, part: Part) -> list[Json]:
        """The chunks for more of it. `part` has only the new text."""

    @abstractmethod
    def closed(self, place: int, part: Part) -> list[Json]: ...

    @property
    def parts(self) -> list[Part]:
        """The parts so far. An answer with nothing in it has one empty text."""
        if self.results:
            return self.results[0].parts or [Text("")]
        return self._closed + join_parts(self._open)

    @property
    def logprobs(self) -> list[TokenLogprob]:
        return (self.results[0].logprobs or []) if self.results else self._logprobs

    def chunks(self, piece: Piece) -> list[Json]:
        self._logprobs += piece.logprobs or ()
        chunks, stretches = [], piece.parts
        if not stretches:
            is_blank = piece.completion and not (self._closed or self._open)
            in_text = self._open and isinstance(self._open[0], Text)
            stretches = [Text("")] if is_blank or (in_text and piece.logprobs) else []
        for stretch in stretches:
            if self._open and owner_of(self._open[0]) != owner_of(stretch):
                chunks += self._close()
            if not self._open:
                chunks += self.opened(len(self._closed), replace(stretch, text=""))
            self._open.append(stretch)
            if stretch.text or (piece.logprobs and isinstance(stretch, Text)):
                chunks += self.added(len(self._closed), stretch)
            if isinstance(stretch, ToolCall) and stretch.complete:
                chunks += self._close()
        return chunks + self._close() if piece.completion and self._open else chunks

    def _close(self) -> list[Json]:
        [part], self._open = join_parts(self._open), []
        self._closed.append(part)
        return self.closed(len(self._closed) - 1, part)
