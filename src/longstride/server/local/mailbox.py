"""Carries pieces from the engine's thread to the event loop, with at most one wake-up a step."""

import asyncio
import math
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Generic, TypeAlias, TypeVar

from longstride.engine.results import Piece
from longstride.engine.sequence import Failure, Listener

T = TypeVar("T")
Letter: TypeAlias = tuple[Piece | Failure, float]  # with the time at which the engine made it

# A wake-up takes about half a millisecond from the kernels, and no reader sees more than 50 updates a second.
_MIN_INTERVAL = 0.02
_UNSTREAMED_INTERVAL = 1.0  # the most work that is lost with an engine, if another is to take over
_MAX_UNSENT = 1024
_MAX_UNREAD = 8192  # tokens, and logprobs with their alternatives: about 2 MB


class Mailbox(Generic[T]):
    """What one query's reader has not yet taken. Only the event loop touches it."""

    def __init__(self, weigh: Callable[[T], int], on_full: Callable[[], None] = lambda: None) -> None:
        self.full = False
        self._weigh = weigh
        self._on_full = on_full
        self._letters: list[T] = []
        self._weight = 0
        self._reader: asyncio.Future[None] | None = None

    def put(self, letter: T) -> None:
        self._letters.append(letter)
        if self._reader is not None:
            if not self._reader.done():
                self._reader.set_result(None)
        else:
            self._weight += self._weigh(letter)
            if self._weight > _MAX_UNREAD and not self.full:
                self.full = True
                self._on_full()

    async def take(self) -> list[T]:
        if not self._letters:
            self._reader = asyncio.get_running_loop().create_future()
            try:
                await self._reader
            finally:
                self._reader = None
        letters, self._letters, self._weight, self.full = self._letters, [], 0, False
        return letters


def letter_weight(letter: Letter) -> int:
    if not isinstance(piece := letter[0], Piece):
        return 0
    return len(piece.token_ids) + sum(1 + len(token.top) for token in piece.logprobs or ())


class Courier:
    """Gathers every query's pieces on the engine's thread, and counts them."""

    def __init__(self) -> None:
        self.tokens = self.steps = 0
        self._loop: asyncio.AbstractEventLoop | None = None
        self._unsent: list[tuple[Mailbox[Letter], Letter]] = []
        self._due = math.inf  # when the unsent pieces are wanted
        self._last_sent = 0.0

    def listener(self, mailbox: Mailbox[Letter], *, streamed: bool) -> Listener:
        """Called on the event loop. A choice's first and last piece go at once; unstreamed ones can wait."""
        self._loop = asyncio.get_running_loop()
        begun: set[int] = set()
        interval = _MIN_INTERVAL if streamed else _UNSTREAMED_INTERVAL

        def listen(event: Piece | Failure) -> None:
            self._unsent.append((mailbox, (event, time.perf_counter())))
            if isinstance(event, Piece) and event.token_ids:
                self.tokens += len(event.token_ids)
                self.steps += 1
            if isinstance(event, Failure) or event.completion or event.index not in begun:
                begun.add(event.index)
                self._due = 0.0
            else:
                self._due = min(self._due, self._last_sent + interval)

        return listen

    def send(self) -> None:
        """Called after each step."""
        now = time.perf_counter()
        if self._loop is not None and (now >= self._due or len(self._unsent) > _MAX_UNSENT):
            unsent, self._unsent, self._due, self._last_sent = self._unsent, [], math.inf, now
            with suppress(RuntimeError):  # the loop has closed, so nobody is waiting
                self._loop.call_soon_threadsafe(_deliver, unsent)


def _deliver(letters: list[tuple[Mailbox[Letter], Letter]]) -> None:
    for mailbox, letter in letters:
        mailbox.put(letter)
