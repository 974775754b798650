"""The pages of sliding-window layers, which a sequence needs only near its end.

Each is the companion of an ordinary page. A table holds the companions of its last few pages, and those
that it leaves behind stay with the prefix cache until their room is needed. A table books the most that it
can come to hold, shared or not, so that sliding never finds the pool empty.
"""

from collections import OrderedDict

from longstride import _native
from longstride._native import PAGE_SLOTS
from longstride.cache.prefixes import Page


class Window:
    """One table's companions."""

    __slots__ = ("ids", "start", "stop")

    def __init__(self) -> None:
        self.ids: list[int] = []  # one for each page of the table; never read outside [start, stop)
        self.start = self.stop = 0


class WindowPool:
    def __init__(self, store: _native.KvStore, reach: int, most_held: int) -> None:
        """A row reads `reach` slots before its own at most, and a table needs `most_held` pages at most."""
        self.size = store.pages
        self.booked = 0
        self._store = store
        self._reach = reach
        self._most_held = most_held
        self._untouched = 0
        self._recycled: list[int] = []
        self._cached: OrderedDict[Page, None] = OrderedDict()  # oldest first

    @property
    def spare(self) -> int:
        """Free or cached."""
        return self.size - self._untouched + len(self._recycled) + len(self._cached)

    def fits(self, pages: int, spare: int = 0) -> bool:
        return self.booked + min(pages + spare, self._most_held) <= self.size

    def usable(self, pages: list[Page], hit: int) -> int:
        """The longest part of a cached prefix whose last window is still there."""
        best = whole_from = 0
        for index, page in enumerate(pages):
            end = min(hit, (index + 1) * PAGE_SLOTS)
            if page.companion is None:
                whole_from = end
            elif whole_from <= max(0, end - self._reach):
                best = end
        return best

    def book(self, window: Window) -> bool:
        """For one more page of the table."""
        if len(window.ids) < self._most_held:
            if self.booked == self.size:
                return False
            self.booked += 1
        window.ids.append(0)
        return True

    def cancel(self, window: Window, page: Page) -> None:
        """For the table's last page."""
        window.ids.pop()
        self.booked -= len(window.ids) < self._most_held
        if window.start <= len(window.ids) < window.stop:
            self._let_go(page)
        window.start, window.stop = min(window.start, len(window.ids)), min(window.stop, len(window.ids))

    def slide(self, window: Window, pages: list[Page], first: int, end: int) -> None:
        """Holds what the rows in slots `first` to `end` read and write, and nothing earlier."""
        start = max(0, first - self._reach) // PAGE_SLOTS
        for page in pages[window.start : min(start, window.stop)]:
            self._let_go(page)
        window.start = max(window.start, start)
        window.stop = max(window.stop, window.start)
        while window.stop * PAGE_SLOTS < end:
            window.ids[window.stop] = self._hold(pages[window.stop])
            window.stop += 1

    def copy(self, source: int, target: Page) -> None:
        assert target.companion is not None
        self._store.copy_page(source, target.companion)

    def replace(self, window: Window, index: int, page: Page, twin: Page) -> None:
        """The table's page gives way to an equal one, which takes its companion if it has none."""
        held = window.start <= index < window.stop
        if held:
            self._let_go(page)
        if twin.companion is None and page.companion is not None:
            del self._cached[page]
            twin.companion, page.companion, self._cached[twin] = page.companion, None, None
        if held:
            window.ids[index] = self._hold(twin)

    def forget(self, page: Page) -> None:
        """Nobody holds the page, and it is about to have other contents."""
        if page.companion is not None:
            del self._cached[page]
            self._recycled.append(page.companion)
            page.companion = None

    def _hold(self, page: Page) -> int:
        if page.companion is None:
            if not self._recycled and self._untouched == self.size:
                self.forget(next(iter(self._cached)))
            page.companion = self._recycled.pop() if self._recycled else self._untouched
            self._untouched = max(self._untouched, page.companion + 1)
        self._cached.pop(page, None)
        page.companion_users += 1
        return page.companion

    def _let_go(self, page: Page) -> None:
        page.companion_users -= 1
        if page.companion_users == 0:
            self._cached[page] = None
