"""Hands out pages, and keeps those that sequences leave behind until their room is needed.

A full page never changes, so sequences share it. A partial page has one owner, who only appends to it;
others take a copy. Equal tokens give equal bits, so which copy a sequence reads makes no difference.
"""

from collections import OrderedDict
from collections.abc import Collection, Sequence
from typing import Self

from longstride import _native
from longstride.cache.prefixes import Page, PrefixTrie
from longstride.cache.states import State, StatePool
from longstride.cache.windows import Window, WindowPool
from longstride.graph import Program, Span

PAGE_SLOTS = _native.PAGE_SLOTS


def pages_for(slots: int) -> int:
    return -(-slots // PAGE_SLOTS)


class PageTable:
    """One sequence's pages, in order."""

    __slots__ = ("ids", "pages", "salt", "sealed", "state", "window")

    def __init__(self, salt: str | None = None) -> None:
        self.salt = salt
        self.pages: list[Page] = []
        self.ids: list[int] = []
        self.sealed = 0  # leading pages that are full and in the trie
        self.state: State | None = None  # if the model has recurrent layers
        self.window = Window()  # if it has sliding-window layers


class PagePool:
    def __init__(
        self, store: _native.KvStore, states: StatePool | None = None, windows: WindowPool | None = None
    ) -> None:
        self.size = store.pages
        self.states = states
        self.windows = windows
        self._store = store
        self._trie = PrefixTrie()
        self._untouched = 0  # pages from here up have never been used, and take no memory
        self._recycled: list[Page] = []
        # Oldest first. Tables let go from their end, so a page always comes before its parent.
        self._cached: OrderedDict[Page, None] = OrderedDict()

    @classmethod
    def of(cls, program: Program, turn_ends: Collection[int] = ()) -> Self:
        """`turn_ends` are the tokens that end a message."""
        return cls(
            program.store,
            StatePool(program.states, program.copy_state, turn_ends) if program.states else None,
            WindowPool(store, program.window_reach, program.most_window_pages)
            if (store := program.window_store)
            else None,
        )

    @property
    def free(self) -> int:
        return self.size - self._untouched + len(self._recycled)

    @property
    def cached(self) -> int:
        """Pages that only the prefix cache holds."""
        return len(self._cached)

    def open(self, table: PageTable, tokens: list[int], reusable: int, spare: int = 0) -> int | None:
        """Gives an empty table room for `tokens`. Returns how many of the first `reusable` it holds already.

        None, with nothing changed, if that would not leave `spare` pages for others.
        """
        states, windows = self.states, self.windows
        if (states and not states.spare) or (windows and not windows.fits(pages_for(len(tokens)), spare)):
            return None
        shared, closest, parted = self._match(table.salt, tokens, reusable)
        hit = parted
        if states:
            hit = states.longest(table.salt, tokens, hit)
        elif windows:  # no architecture has both
            hit = windows.usable([*shared, closest] if closest else shared, hit)
        if hit < parted:
            shared, closest, hit = self._match(table.salt, tokens, hit)
        in_use = sum(page.users > 0 for page in shared)
        if pages_for(len(tokens)) - in_use + spare > self.free + self.cached:
            return None
        for page in shared:
            self._book(table)
            self._append(table, page)
        table.sealed = len(shared)
        if closest is not None and closest in self._cached:  # being copied is a use too
            self._cached.move_to_end(closest)
        companion = None if closest is None else closest.companion
        self.grow(table, len(tokens))
        if windows:
            windows.slide(table.window, table.pages, hit, hit)
        if closest is not None:  # even if it has just been evicted, nothing has been written over it yet
            self._store.copy_page(closest.id, table.ids[len(shared)])
            if windows and companion is not None:
                windows.copy(companion, table.pages[len(shared)])
        if states:
            table.state = states.open(table.salt, tokens, hit, parted)
        return hit

    def close(self, table: PageTable, tokens: list[int], count: int) -> None:
        """Empties a table. Its first `count` slots, which hold those of `tokens`, are kept for others."""
        if count:
            self.share(table, tokens, count)
        self.shrink(table, 0)
        if self.states and table.state:
            self.states.close(table.state, table.salt, tokens[:count])
            table.state = None

    def span(
        self, table: PageTable, tokens: Sequence[int], chain: int, parents: Sequence[int], wanted: int
    ) -> Span:
        """A table's part of the next pass. The recurrent states that it saves are offered by `share`."""
        if self.windows:
            end = chain + len(parents)
            self.windows.slide(table.window, table.pages, min(end - len(tokens), chain - 1), end)
        span = Span(tokens, chain, parents, table.ids, wanted, window_pages=table.window.ids)
        if not (self.states and table.state):
            return span
        return span._replace(state=table.state.id, saves=self.states.plan(table.state, chain))

    def grow(self, table: PageTable, slots: int) -> int:
        """Makes room for `slots`, or for as many as it can. Returns the room that the table then has."""
        while len(table.pages) * PAGE_SLOTS < slots and self.free + self.cached and self._book(table):
            self._append(table, self._take())
        return len(table.pages) * PAGE_SLOTS

    def shrink(self, table: PageTable, slots: int) -> None:
        """Lets go of the pages past `slots`."""
        while (len(table.pages) - 1) * PAGE_SLOTS >= slots:
            table.ids.pop()
            if self.windows:
                self.windows.cancel(table.window, table.pages[-1])
            self._let_go(table.pages.pop())
        table.sealed = min(table.sealed, len(table.pages))

    def share(self, table: PageTable, tokens: list[int], count: int) -> None:
        """Offers the table's first `count` slots, which hold those of `tokens`, to later sequences."""
        for index in range(table.sealed, pages_for(count)):
            page = table.pages[index]
            content = tuple(tokens[index * PAGE_SLOTS : min((index + 1) * PAGE_SLOTS, count)])
            self._trie.unlink(page)  # it may be there with fewer tokens
            parent = table.pages[index - 1] if index else self._trie.root(table.salt)
            twin, same = parent.closest_child(content)
            if twin is None or same < len(content):
                self._trie.link(parent, page, content)
            elif same == PAGE_SLOTS:
                if self.windows:
                    self.windows.replace(table.window, index, page, twin)
                table.pages[index], table.ids[index] = self._hold(twin), twin.id
                self._let_go(page)
        table.sealed = count // PAGE_SLOTS
        if self.states and table.state:
            self.states.commit(table.state, table.salt, tokens, count)

    def _match(self, salt: str | None, tokens: list[int], most: int) -> tuple[list[Page], Page | None, int]:
        """The full pages that `tokens` start with, one that continues them in part, and the tokens in all."""
        shared: list[Page] = []
        parent, hit = self._trie.root(salt), 0
        while True:
            closest, count = parent.closest_child(tuple(tokens[hit : min(hit + PAGE_SLOTS, most)]))
            hit += count
            if closest is None or count < PAGE_SLOTS:
                return shared, closest, hit
            shared.append(parent := closest)

    def _book(self, table: PageTable) -> bool:
        return self.windows is None or self.windows.book(table.window)

    def _take(self) -> Page:
        if self._recycled:
            return self._recycled.pop()
        if self._untouched < self.size:
            self._untouched += 1
            return Page(self._untouched - 1)
        page, _ = self._cached.popitem(last=False)
        self._trie.unlink(page)
        if self.windows:
            self.windows.forget(page)
        return page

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
            self._recycled.append(page)
            if self.windows:
                self.windows.forget(page)
        elif page.users == 0:
            self._cached[page] = None
