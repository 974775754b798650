"""The pages of sliding-window layers, which a sequence needs only near its end.

Each window page belongs to an ordinary page. A table holds those of its last few pages, and those
that it leaves behind stay with the prefix cache until their room is needed. A table books the most that it
can come to hold, shared or not, so that sliding never finds the pool empty.
"""

from longstride import _native
from longstride._native import PAGE_SLOTS
from longstride.cache.allocator import Allocator
from longstride.cache.prefixes import Page


class Window:
    """The window pages of one table."""

    __slots__ = ("ids", "start", "stop")

    def __init__(self) -> None:
        self.ids: list[int] = []  # one for each page of the table; never read outside [start, stop)
        self.start = self.stop = 0


class WindowPool(Allocator[Page]):
    def __init__(self, store: _native.KvStore, reach: int, max_held: int) -> None:
        super().__init__(store.pages)
        self.booked = 0
        self._store = store
        self._reach = reach  # the most slots that a row reads before its own
        self._max_held = max_held  # the most pages that one table needs

    def fits(self, pages: int, spare: int = 0) -> bool:
        return self.booked + min(pages + spare, self._max_held) <= self.size

    def usable(self, pages: list[Page], hit: int) -> int:
        """The longest part of a cached prefix whose last window is still there."""
        best = whole_from = 0
        for index, page in enumerate(pages):
            end = min(hit, (index + 1) * PAGE_SLOTS)
            if page.window_id is None:
                whole_from = end
            elif whole_from <= max(0, end - self._reach):
                best = end
        return best

    def book(self, window: Window) -> bool:
        """Books room for one more page of a table, if there is any."""
        if len(window.ids) < self._max_held:
            if self.booked == self.size:
                return False
            self.booked += 1
        window.ids.append(0)
        return True

    def cancel(self, window: Window, page: Page) -> None:
        """Cancels the booking for a table's last page."""
        window.ids.pop()
        self.booked -= len(window.ids) < self._max_held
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
        assert target.window_id is not None
        self._store.copy_page(source, target.window_id)

    def replace(self, window: Window, index: int, page: Page, duplicate: Page) -> None:
        """Swaps a table's page for an equal one, which takes over its window page if it has none."""
        held = window.start <= index < window.stop
        if held:
            self._let_go(page)
        if duplicate.window_id is None and page.window_id is not None:
            duplicate.window_id = self._cached[duplicate] = self._cached.pop(page)
            page.window_id = None
        if held:
            window.ids[index] = self._hold(duplicate)

    def forget(self, page: Page) -> None:
        """Frees the window page of a page that nobody holds, and that is about to have other content."""
        if page.window_id is not None:
            self._recycled.append(self._cached.pop(page))
            page.window_id = None

    def _evicted(self, entry: Page) -> None:
        entry.window_id = None

    def _hold(self, page: Page) -> int:
        if page.window_id is None:
            page.window_id = self._take()
        self._cached.pop(page, None)
        page.window_users += 1
        return page.window_id

    def _let_go(self, page: Page) -> None:
        page.window_users -= 1
        if page.window_users == 0 and page.window_id is not None:
            self._cached[page] = page.window_id
