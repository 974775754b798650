"""Runs parsing, templating and tokenising off the event loop."""

import asyncio
import pickle
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from longstride.errors import LongstrideError
from longstride.text.render_budget import interruption

T = TypeVar("T")

_LARGE_BYTES = 64 << 10
_GRAMMAR_THREADS = 4  # they mostly wait, each for a process that tries a grammar


def size_of(data: object) -> int:
    """A measure of any plain data, taken at native speed."""
    return len(pickle.dumps(data))


class Workers:
    """One thread for large inputs and one for the rest, so that a short request never waits for a huge one.

    More threads would only take cores from the kernels. A new grammar can take seconds whatever its size,
    so grammars have threads of their own.
    """

    def __init__(self) -> None:
        self._small = ThreadPoolExecutor(1, "longstride-small")
        self._large = ThreadPoolExecutor(1, "longstride-large")
        self._grammars = ThreadPoolExecutor(_GRAMMAR_THREADS, "longstride-grammar")
        self._closed = False

    async def run(self, work: Callable[[], T], input_bytes: int) -> T:
        """If this is cancelled, work that has not begun never does, and a template stops rendering."""
        lane = self._large if input_bytes > _LARGE_BYTES else self._small
        return await self._run_on(lane, work)

    async def compile(self, work: Callable[[], T]) -> T:
        return await self._run_on(self._grammars, work)

    def close(self) -> None:
        """Fails all work as soon as it can be stopped, since the process cannot exit before it ends."""
        self._closed = True

    async def _run_on(self, lane: ThreadPoolExecutor, work: Callable[[], T]) -> T:
        abandoned = threading.Event()

        def check() -> None:
            if self._closed or abandoned.is_set():
                raise LongstrideError("This LLM is closed.", code="closed")

        def interruptible() -> T:
            check()
            token = interruption.set(check)
            try:
                return work()
            finally:
                # A lane's threads end when it is collected. One that kept `check` would keep its own lane.
                interruption.reset(token)

        try:
            return await asyncio.wrap_future(lane.submit(interruptible))
        finally:
            abandoned.set()
