"""Shows how much of a long prompt has been read, while the command waits for its first token."""

import threading
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import TypeVar

T = TypeVar("T")

_DELAY_SECONDS = 1.0  # a shorter wait needs no explaining
_POLL_SECONDS = 0.1


def with_prefill_progress(pieces: Iterable[T], read: Callable[[], tuple[int, int]]) -> Iterator[T]:
    """Waits for the first piece, and gives them all. `read` tells the tokens read, and those in all."""
    rest, arrived = iter(pieces), threading.Event()
    watcher = threading.Thread(target=_watch, args=(read, arrived), daemon=True)
    watcher.start()
    try:
        return chain(list(islice(rest, 1)), rest)
    finally:
        arrived.set()
        watcher.join()  # so that the bar is gone before any text is written


def _watch(read: Callable[[], tuple[int, int]], arrived: threading.Event) -> None:
    if arrived.wait(_DELAY_SECONDS):
        return
    from longstride.cli.status_line import StatusLine  # slow to import

    done, total = read()
    while not total:  # a long prompt may take a while to reach the engine
        if arrived.wait(_POLL_SECONDS):
            return
        done, total = read()
    line = StatusLine(lambda: (done, total, f"Reading the prompt: {done:,} of {total:,} tokens"))
    line.start()
    try:
        while not arrived.wait(_POLL_SECONDS):
            if (now := read())[1]:  # it is all zeros once the prompt has been read
                done, total = now
            line.refresh()
    finally:
        line.stop()
