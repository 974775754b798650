"""Carries events from the engine's thread to their readers, with at most one wake-up a step for a loop."""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from longstride.session.answer import Send
from longstride.session.events import Failure, Piece

T = TypeVar("T")

# A wake-up takes about half a millisecond from the kernels, and no client sees more than 50 updates a second.
MIN_INTERVAL = 0.02
UNSTREAMED_INTERVAL = 1.0  # the most work that is lost with an engine, if another is to take over
_MAX_UNSENT = 1024
_MAX_UNREAD = 8192  # tokens, and logprobs with their alternatives: about 2 MB


class EventQueue(Generic[T]):
    """What an async reader has not yet taken. Only its event loop touches it."""

    def __init__(self, on_full: Callable[[], None] = lambda: None) -> None:
        self.full = False
        self._on_full = on_full
        self._events: list[T] = []
        self._weight = 0
        self._reader: asyncio.Future[None] | None = None

    def put(self, event: T) -> None:
        self._events.append(event)
        if self._reader is not None:
            if not self._reader.done():
                self._reader.set_result(None)
        elif isinstance(event, Piece):
            self._weight += len(event.token_ids) + sum(1 + len(token.top) for token in event.logprobs or ())
            if self._weight > _MAX_UNREAD and not self.full:
                self.full = True
                self._on_full()

    async def take(self) -> list[T]:
        if not self._events:
            self._reader = asyncio.get_running_loop().create_future()
            try:
                await self._reader
            finally:
                self._reader = None
        events, self._events, self._weight, self.full = self._events, [], 0, False
        return events


@dataclass
class Reader:
    """Where one query's events go. It is filled in when the reading begins."""

    deliver: Send = lambda _: None
    loop: asyncio.AbstractEventLoop | None = None  # on which to deliver; None is the engine's thread
    interval: float = 0  # the seconds for which its pieces may be held back
    begun: set[int] = field(default_factory=set)


class Dispatcher:
    """Gathers every query's events on the engine's thread, and counts them."""

    def __init__(self) -> None:
        self.tokens = self.steps = 0
        self._unsent: list[tuple[Reader, Piece | Failure]] = []
        self._due = math.inf  # when the unsent events are wanted
        self._last_sent = 0.0

    def put(self, reader: Reader, event: Piece | Failure) -> None:
        """A choice's first and last piece go at the end of this step, and the others may wait."""
        self._unsent.append((reader, event))
        if isinstance(event, Piece) and event.token_ids:
            self.tokens += len(event.token_ids)
            self.steps += 1
        if isinstance(event, Failure) or event.completion or _is_first(event, reader):
            reader.begun.add(event.index)
            self._due = 0.0
        else:
            self._due = min(self._due, self._last_sent + reader.interval)

    def send(self) -> None:
        """Called after each step."""
        now = time.perf_counter()
        if now < self._due and len(self._unsent) <= _MAX_UNSENT:
            return
        by_loop = defaultdict(list)
        for reader, event in self._unsent:
            by_loop[reader.loop].append((reader, event))
        self._unsent, self._due, self._last_sent = [], math.inf, now
        for loop, events in by_loop.items():
            if loop is None:
                _deliver(events)
            else:
                with suppress(RuntimeError):  # the loop has closed, so nobody is waiting
                    loop.call_soon_threadsafe(_deliver, events)


def _is_first(piece: Piece, reader: Reader) -> bool:
    return piece.prompt_read is None and piece.index not in reader.begun


def _deliver(events: list[tuple[Reader, Piece | Failure]]) -> None:
    for reader, event in events:
        reader.deliver(event)
