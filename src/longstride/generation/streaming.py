"""Feeds a streamer as transformers does: the prompts, then a token for every row at a time, then the end."""

import reprlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol, runtime_checkable

from longstride.generation.batch import Batch
from longstride.generation.values import ArgumentTypeError
from longstride.session.events import Piece


@runtime_checkable
class Streamer(Protocol):
    def put(self, value: Any, /) -> object: ...

    def end(self) -> object: ...


@contextmanager
def ending(streamer: object) -> Iterator[None]:
    """Ends the stream whatever happens, or a reader on another thread would wait for ever."""
    if streamer is None:
        yield
        return
    if not isinstance(streamer, Streamer):
        raise ArgumentTypeError(
            f"streamer must have put() and end(), as TextStreamer does, not be {reprlib.repr(streamer)}.",
            "streamer",
        )
    try:
        yield
    finally:
        streamer.end()


def feed(streamer: Streamer, batch: Batch, pieces: Iterable[Piece]) -> list[list[int]]:
    """Feeds the streamer and returns the answers. Each column waits for the slowest row."""
    answers: list[list[int]] = [[] for _ in batch.rows]
    running = set(range(len(answers)))
    streamer.put(batch.followed_by(answers))
    sent = 0
    for piece in pieces:
        answers[piece.index] += piece.token_ids
        if piece.completion is not None:
            running.remove(piece.index)
        ready = min(len(answers[index]) for index in running) if running else max(map(len, answers))
        for column in range(sent, ready):
            streamer.put(batch.array([row[column] if column < len(row) else batch.pad for row in answers]))
        sent = ready
    return answers
