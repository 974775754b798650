"""The queue through which other threads reach the one that runs a model, and by which it is stopped."""

import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from queue import SimpleQueue
from typing import TypeVar

from longstride.errors import LongstrideError
from longstride.graph import Program

T = TypeVar("T")


class Inbox(SimpleQueue[T | None]):
    """None tells its thread to stop. As a SimpleQueue, it may be fed from a finaliser."""

    def __init__(self) -> None:
        self._closing = threading.RLock()
        self._closed = False
        self._process = os.getpid()

    @contextmanager
    def accepting(self) -> Iterator[None]:
        """Raises unless the thread can take new work. What is put meanwhile cannot land behind the None."""
        if os.getpid() != self._process:
            raise LongstrideError("An LLM cannot be used after a fork. Create one in each process.")
        with self._closing:
            if self._closed:
                raise LongstrideError("This LLM is closed.", code="closed")
            yield

    def close(self, thread: threading.Thread, programs: Iterable[Program]) -> None:
        """Stops its thread at once, even in the middle of a pass of one of these programs."""
        if os.getpid() != self._process:
            return
        with self._closing:
            self._closed = True
            self.put(None)
        for program in programs:
            program.abandon()
        if threading.current_thread() is not thread:
            thread.join()
