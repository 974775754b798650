"""A page pool that saves what it computes to the disk cache, and restores from there what memory lacks.

Full pages, their window pages and saved recurrent states are written as soon as they exist. A table is
restored after it has been opened, straight into its own pages, and its sequence takes no rows meanwhile.
"""

import threading
import time
from collections.abc import Collection
from functools import partial
from typing import Any

from longstride.cache.allocator import Allocator
from longstride.cache.disk import PATIENCE_SECONDS, Blocks, Copy, DiskCache
from longstride.cache.pages import PAGE_SLOTS, PagePool, PageTable, pages_for
from longstride.graph import Program


class DiskBackedPool(PagePool):
    def __init__(
        self, program: Program, turn_ends: Collection[int], disk: DiskCache, identity: bytes
    ) -> None:
        """`identity` stands for all that decides the bits of the program's cache, but for their prefix."""
        plain = PagePool.of(program, turn_ends)
        super().__init__(program.store, plain.states, plain.windows)
        self.disk = disk
        self.reach = program.window_reach
        self.blocks: dict[str, Blocks] = {}
        self.overdue: _Restore | None = None  # the latest that was given up

        def add(kind: str, owner: Allocator[Any], size: int, out: Copy, back: Copy) -> None:
            blocks = self.blocks[kind] = Blocks(identity + f"{kind} {size}".encode(), size, out, back)
            owner.on_take = partial(disk.release, blocks)

        for kind, owner, store in (
            ("page", self, program.store),
            ("window", self.windows, program.window_store),
        ):
            if owner and store:
                add(kind, owner, store.bytes_per_page, store.read_page, store.write_page)
        if self.states:
            add("state", self.states, program.state_bytes, program.read_state, program.write_state)

    def open(self, table: PageTable, content: list[int], reusable: int, spare: int = 0) -> int | None:
        hit = super().open(table, content, reusable, spare)
        limit = min(reusable, table.restorable)
        # Until the disk answers again, each request would wait out the same patience in vain.
        has_stopped = self.overdue is not None and self.overdue.is_waiting
        if hit is not None and limit - hit >= PAGE_SLOTS and not has_stopped:
            table.restore = _Restore(self, table, content[:limit], hit)
        if hit and self.states:
            self._save_state(table, content, hit, table.ids, fresh=False)
        return hit

    def share(self, table: PageTable, content: list[int], count: int) -> None:
        full, saves = table.full, table.state.saves if table.state else []
        super().share(table, content, count)
        self._save_pages(table, content, full, fresh=True)
        for length, _ in saves:
            if length <= count:
                self._save_state(table, content, length, table.ids, fresh=True)

    def close(self, table: PageTable, content: list[int], count: int) -> None:
        """Also renews the whole prefix on disk, where its start may have aged while memory served it."""
        if table.restore:
            table.restore.cancel()
        if count:
            self.share(table, content, count)
        self._save_pages(table, content, 0, fresh=False)
        ids = list(table.ids)
        super().close(table, content, count)
        if self.states:
            self._save_state(table, content, count, ids, fresh=True)

    def adopt(self, table: PageTable, content: list[int], count: int) -> None:
        """Offers what has been restored to other sequences, without writing it back."""
        super().share(table, content, count)
        if self.states and table.state:
            self.states.adopt(table.state, table.keys, content, count)
            self._save_state(table, content, count, table.ids, fresh=False)

    def _save_pages(self, table: PageTable, content: list[int], first: int, *, fresh: bool) -> None:
        """Dates each page a little before its parent, so that a prefix is deleted from its end."""
        now = time.time_ns()
        for index in range(first, table.full):
            page, key = table.pages[index], table.keys.at(content, (index + 1) * PAGE_SLOTS)
            used = now - 1000 * index
            self.disk.save(self.blocks["page"], page.id, key, used, fresh=fresh)
            if page.window_id is not None:
                self.disk.save(self.blocks["window"], page.window_id, key, used, fresh=fresh)

    def _save_state(
        self, table: PageTable, content: list[int], length: int, ids: list[int], *, fresh: bool
    ) -> None:
        """Saves the state at `length`, if there is one, and the partial page in which it ends."""
        assert self.states
        if length >= PAGE_SLOTS and (state := self.states.find(table.keys, content, length)) is not None:
            key, now = table.keys.at(content, length), time.time_ns()
            if length % PAGE_SLOTS:
                self.disk.save(self.blocks["page"], ids[length // PAGE_SLOTS], key, now, fresh=fresh)
            self.disk.save(self.blocks["state"], state, key, now, fresh=fresh)


class _Restore:
    """Fills a table from disk: one thread finds the longest usable prefix, and then several read it."""

    def __init__(self, pool: DiskBackedPool, table: PageTable, content: list[int], start: int) -> None:
        self.count: int | None = None
        self._pool, self._table, self._content, self._start = pool, table, content, start
        self._keys = table.keys.copy()  # for other threads
        self._end = start
        self._reading = self._cancelled = False
        self._queued = False  # while all of its reads are behind those of other tables
        self._failed_at: int | None = None  # the shortest prefix that needs an entry that could not be read
        self._tasks = 1
        self._progress = time.monotonic()
        self._lock = threading.Condition()  # held while the table's memory is written
        pool.disk.searches.put(self._search)

    @property
    def is_waiting(self) -> bool:
        return self._tasks > 0

    def poll(self) -> bool:
        if self._tasks:
            progress = max(self._progress, self._pool.disk.last_read if self._queued else 0)
            if time.monotonic() - progress < PATIENCE_SECONDS:
                return False
            self._failed_at, self._pool.overdue = 0, self
        elif self._end > self._start and not self._reading:
            self._start_reading()
            return False
        self.cancel()
        if self._failed_at is not None:
            self._table.restorable = self._failed_at - 1
            return True
        if self._reading:
            self._pool.adopt(self._table, self._content, self._end)
        self.count = self._end
        return True

    def wait(self, seconds: float) -> None:
        with self._lock:
            self._lock.wait_for(lambda: not self._tasks, seconds)

    def cancel(self) -> None:
        with self._lock:
            self._cancelled, self._table.restore = True, None

    def _search(self) -> None:
        try:
            self._end = self._start if self._cancelled else self._longest()
        finally:
            self._finish_task()

    def _longest(self) -> int:
        pool, start, limit = self._pool, self._start, len(self._content)
        first = end = start // PAGE_SLOTS * PAGE_SLOTS
        while end + PAGE_SLOTS <= limit and self._has("page", end + PAGE_SLOTS):
            end += PAGE_SLOTS
        if pool.states:
            lengths = range(min(limit, end + PAGE_SLOTS - 1), start, -1)
            return next((n for n in lengths if self._has("state", n) and self._has("page", n)), start)
        if pool.windows:  # from the end, back to where a whole window of them is there
            for length in range(end, first, -PAGE_SLOTS):
                if length <= end - pool.reach:
                    break
                if not self._has("window", length):
                    end = length - PAGE_SLOTS
        return max(start, end)

    def _has(self, kind: str, length: int) -> bool:
        self._progress = time.monotonic()
        return self._pool.disk.has(self._pool.blocks[kind], self._keys.at(self._content, length))

    def _start_reading(self) -> None:
        table, windows, end = self._table, self._pool.windows, self._end
        pages = range(self._start // PAGE_SLOTS, pages_for(end))
        entries = [("page", table.ids[index], min((index + 1) * PAGE_SLOTS, end)) for index in pages]
        if windows:
            windows.slide(table.window, table.pages, end, end)
            if pages.start < table.window.start:  # its window page stops at `_start`, and will not be read
                windows.forget(table.pages[pages.start])
            held = range(max(pages.start, table.window.start), pages.stop)
            entries += [("window", table.window.ids[index], (index + 1) * PAGE_SLOTS) for index in held]
        if table.state:
            table.state.reached = end  # so it is not kept if the table closes early
            entries.append(("state", table.state.id, end))
        self._reading = self._queued = True
        self._tasks, self._progress = len(entries), time.monotonic()
        for kind, block, length in entries:
            key = self._keys.at(self._content, length)
            self._pool.disk.reads.put(partial(self._read, self._pool.blocks[kind], block, key, length))

    def _read(self, blocks: Blocks, block: int, key: bytes, length: int) -> None:
        if self._queued:
            self._progress = time.monotonic()
            self._queued = False
        failed = not self._cancelled and self._failed_at is None
        try:
            data = self._pool.disk.read(blocks, key) if failed else None
            with self._lock:
                if data is not None and not self._cancelled:
                    blocks.copy_in(block, data)
                    failed = False
        finally:
            self._finish_task(length if failed else None)

    def _finish_task(self, failed_at: int | None = None) -> None:
        with self._lock:
            if failed_at is not None:
                self._failed_at = min(failed_at, self._failed_at or failed_at)
            self._tasks -= 1
            self._progress = time.monotonic()
            self._lock.notify_all()
