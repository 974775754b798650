"""The free list and the eviction order that pages, window pages and recurrent states have in common."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar

Entry = TypeVar("Entry")


class Allocator(Generic[Entry]):
    """Hands out ids below `size`. When none is free, it evicts the least recently used cached entry."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.on_take: Callable[[int], None] = lambda _: None  # hears an id before its memory is reused
        self._untouched = 0  # ids from here up have never been used, and take no memory
        self._recycled: list[int] = []
        self._cached: OrderedDict[Entry, int] = OrderedDict()  # held by no sequence; oldest first

    @property
    def free(self) -> int:
        return self.size - self._untouched + len(self._recycled)

    @property
    def cached(self) -> int:
        return len(self._cached)

    @property
    def spare(self) -> int:
        return self.free + self.cached

    def _take(self) -> int:
        if self._recycled:
            taken = self._recycled.pop()
        elif self._untouched < self.size:
            taken, self._untouched = self._untouched, self._untouched + 1
        else:
            entry, taken = self._cached.popitem(last=False)
            self._evicted(entry)
        self.on_take(taken)
        return taken

    def _evicted(self, entry: Entry) -> None:
        """Hears that an entry's id is about to be used for something else."""
