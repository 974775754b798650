"""Hands out pages, and keeps those that sequences leave behind until their room is needed.

A full page never changes, so sequences share it. A partial page has one owner, who only appends to it;
others take a copy. Equal content gives equal bits, so which copy a sequence reads makes no difference.
"""

import sys
from collections.abc import Collection, Sequence
from typing import Protocol, Self

from longstride import _native
from longstride.cache.allocator import Allocator
from longstride.cache.prefixes import Page, PrefixTrie
from longstride.cache.states import State, StatePool
from longstride.cache.windows import Window, WindowPool
from longstride.graph import Grid, LoadedAdapter, Program, Span
from longstride.identity import PrefixKeys

PAGE_SLOTS = _native.PAGE_SLOTS


def pages_for(slots: int) -> int:
    return -(-slots // PAGE_SLOTS)


class Restore(Protocol):
    """The filling of a newly opened table from disk. Meanwhile the table may be closed, but not used."""

    count: int | None  # once it has ended: the slots that the table holds, or None if it must be reopened

    def poll(self) -> bool:
        """Moves it on, without waiting. Returns whether it has ended, and so has left its table."""

    def wait(self, seconds: float) -> None:
        """Waits, for at most this long, until a poll would move it on."""

    def cancel(self) -> None: ...


class PageTable:
    """One sequence's pages, in order."""

    __slots__ = (
        "adapter",
        "full",
        "grids",
        "ids",
        "keys",
        "pages",
        "restorable",
        "restore",
        "state",
        "window",
    )

    def __init__(self, salt: str | None = None, adapter: LoadedAdapter | None = None) -> None:
        # Both are set here, so that pages are always filed under the adapter that computed them.
        self.keys = PrefixKeys(salt, adapter.digest if adapter else None)
        self.adapter = adapter.number if adapter else 0
        self.grids: Sequence[Grid] = ()  # the slots that hold pictures
        self.pages: list[Page] = []
        self.ids: list[int] = []
        self.full = 0  # leading pages that are full and in the trie
        self.state: State | None = None  # if the model has recurrent layers
        self.window = Window()  # if it has sliding-window layers
        self.restore: Restore | None = None
        self.restorable = sys.maxsize  # past this many slots, the disk has failed it


class PagePool(Allocator[Page]):
    """Hands out pages. Tables let go from their end, so a page is always evicted before its parent."""

    def __init__(
        self, store: _native.KvStore, states: StatePool | None = None, windows: WindowPool | None = None
    ) -> None:
        super().__init__(store.pages)
        self.states = states
        self.windows = windows
        self._store = store
        self._trie = PrefixTrie()

    @classmethod
    def of(cls, program: Program, turn_ends: Collection[int] = ()) -> Self:
        """Makes the pool for a program's cache. `turn_ends` are the tokens that end a message."""
        return cls(
            program.store,
            StatePool(program.states, program.copy_state, turn_ends) if program.states else None,
            WindowPool(store, program.window_reach, program.most_window_pages)
            if (store := program.window_store)
            else None,
        )

    def lookup(self, table: PageTable, content: list[int], reusable: int) -> int:
        """How many slots `open` would find cached."""
        return self._usable(table, content, *self._match(table, content, reusable))

    def open(self, table: PageTable, content: list[int], reusable: int, spare: int = 0) -> int | None:
        """Gives an empty table room for `content`. Returns how many of the first `reusable` it holds already.

        Returns None, with nothing changed, if that would not leave `spare` pages for others.
        """
        states, windows = self.states, self.windows
        if (states and not states.spare) or (windows and not windows.fits(pages_for(len(content)), spare)):
            return None
        shared, closest, parted = self._match(table, content, reusable)
        hit = self._usable(table, content, shared, closest, parted)
        if hit < parted:
            shared, closest, hit = self._match(table, content, hit)
        in_use = sum(page.users > 0 for page in shared)
        if pages_for(len(content)) - in_use + spare > self.spare:
            return None
        for page in shared:
            self._book(table)
            self._append(table, page)
        table.full = len(shared)
        if closest is not None and closest in self._cached:  # being copied is a use too
            self._cached.move_to_end(closest)
        window_id = None if closest is None else closest.window_id
        self.grow(table, len(content))
        if windows:
            windows.slide(table.window, table.pages, hit, hit)
        if closest is not None:  # even if it has just been evicted, nothing has been written over it yet
            self._store.copy_page(closest.id, table.ids[len(shared)])
            if windows and window_id is not None:
                windows.copy(window_id, table.pages[len(shared)])
        if states:
            table.state = states.open(table.keys, content, hit, parted)
        return hit

    def close(self, table: PageTable, content: list[int], count: int) -> None:
        """Empties a table. Its first `count` slots, which hold those of `content`, are kept for others."""
        if count:
            self.share(table, content, count)
        self.shrink(table, 0)
        if self.states and table.state:
            self.states.close(table.state, table.keys, content, count)
            table.state = None

    def span(
        self, table: PageTable, tokens: Sequence[int], chain: int, parents: Sequence[int], wanted: int
    ) -> Span:
        """Makes a table's part of the next pass. `share` offers the recurrent states that it saves."""
        if self.windows:
            end = chain + len(parents)
            self.windows.slide(table.window, table.pages, min(end - len(tokens), chain - 1), end)
        span = Span(
            tokens,
            chain,
            parents,
            table.ids,
            wanted,
            window_pages=table.window.ids,
            adapter=table.adapter,
            grids=table.grids,
        )
        if not (self.states and table.state):
            return span
        return span._replace(state=table.state.id, saves=self.states.plan(table.state, chain))

    def grow(self, table: PageTable, slots: int) -> int:
        """Makes room for `slots`, or for as many as it can. Returns the room that the table then has."""
        while len(table.pages) * PAGE_SLOTS < slots and self.spare and self._book(table):
            self._append(table, Page(self._take()))
        return len(table.pages) * PAGE_SLOTS

    def shrink(self, table: PageTable, slots: int) -> None:
        """Lets go of the pages past `slots`."""
        while (len(table.pages) - 1) * PAGE_SLOTS >= slots:
            table.ids.pop()
            if self.windows:
                self.windows.cancel(table.window, table.pages[-1])
            self._let_go(table.pages.pop())
        table.full = min(table.full, len(table.pages))

    def share(self, table: PageTable, content: list[int], count: int) -> None:
        """Offers the table's first `count` slots, which hold those of `content`, to later sequences."""
        for index in range(table.full, pages_for(count)):
            page = table.pages[index]
            held = tuple(content[index * PAGE_SLOTS : min((index + 1) * PAGE_SLOTS, count)])
            self._trie.unlink(page)  # it may be there with fewer slots
            parent = table.pages[index - 1] if index else self._trie.root(table.keys.namespace)
            duplicate, same = parent.closest_child(held)
            if duplicate is None or same < len(held):
                self._trie.link(parent, page, held)
            elif same == PAGE_SLOTS:
                if self.windows:
                    self.windows.replace(table.window, index, page, duplicate)
                table.pages[index], table.ids[index] = self._hold(duplicate), duplicate.id
                self._let_go(page)
        table.full = count // PAGE_SLOTS
        if self.states and table.state:
            self.states.commit(table.state, table.keys, content, count)

    def _match(self, table: PageTable, content: list[int], limit: int) -> tuple[list[Page], Page | None, int]:
        """Finds the full pages that start `content`, one that goes on in part, and the slots in all."""
        shared: list[Page] = []
        parent, hit = self._trie.root(table.keys.namespace), 0
        while True:
            closest, count = parent.closest_child(tuple(content[hit : min(hit + PAGE_SLOTS, limit)]))
            hit += count
            if closest is None or count < PAGE_SLOTS:
                return shared, closest, hit
            shared.append(parent := closest)

    def _usable(
        self, table: PageTable, content: list[int], shared: list[Page], closest: Page | None, hit: int
    ) -> int:
        """Cuts a match back to where there is a recurrent state, or a whole window. No model has both."""
        if self.states:
            return self.states.longest(table.keys, content, hit)
        return self.windows.usable([*shared, closest] if closest else shared, hit) if self.windows else hit

    def _book(self, table: PageTable) -> bool:
        return self.windows is None or self.windows.book(table.window)

    def _evicted(self, entry: Page) -> None:
        self._trie.unlink(entry)
        if self.windows:
            self.windows.forget(entry)

    def _append(self, table: PageTable, page: Page) -> None:
        table.pages.append(self._hold(page))
        table.ids.append(page.id)

    def _hold(self, page: Page) -> Page:
        self._cached.pop(page, None)
        page.users += 1
        return page

    def _let_go(self, page: Page) -> None:
        page.users -= 1
        if page.users == 0 and page.parent is None:
            self._recycled.append(page.id)
            if self.windows:
                self.windows.forget(page)
        elif page.users == 0:
            self._cached[page] = page.id
