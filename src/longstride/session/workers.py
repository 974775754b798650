"""Runs parsing, templating and tokenising off the event loop."""

import asyncio
import pickle
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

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

    async def run(self, work: Callable[[], T], input_bytes: int) -> T:
        """If this is cancelled, work that has not begun never does."""
        lane = self._large if input_bytes > _LARGE_BYTES else self._small
        return await asyncio.wrap_future(lane.submit(work))

    async def compile(self, work: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._grammars.submit(work))
