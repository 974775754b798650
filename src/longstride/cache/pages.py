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
from longstride.graph import Program, Span

PAGE_SLOTS = _native.PAGE_SLOTS


def pages_for(slots: int) -> int:
    return -(-slots // PAGE_SLOTS)


class PageTable:
    """One sequence's pages, in order."""

    __slots__ = ("ids", "pages", "salt", "sealed", "state")

    def __init__(self, salt: str | None = None) -> None:
        self.salt = salt
        self.pages: list[Page] = []
        self.ids: list[int] = []
        self.sealed = 0  # leading pages that are full and in the trie
        self.state: State | None = None  # if the model has recurrent layers


class PagePool:
    def __init__(self, store: _native.KvStore, states: StatePool | None = None) -> None:
        self.size = store.pages
        self.states = states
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
        if self.states and not self.states.spare:
            return None
        shared, closest, hit = self._match(table.salt, tokens, reusable)
        parted = hit
        if self.states:
            shared, closest, hit = self._match(
                table.salt, tokens, self.states.longest(table.salt, tokens, hit)
            )
        in_use = sum(page.users > 0 for page in shared)
        if pages_for(len(tokens)) - in_use + spare > self.free + self.cached:
            return None
        for page in shared:
            self._append(table, page)
        table.sealed = len(shared)
        if closest is not None and closest in self._cached:  # being copied is a use too
            self._cached.move_to_end(closest)
        self.grow(table, len(tokens))
        if closest is not None:  # even if `grow` evicted it, nothing has been written over it yet
            self._store.copy_page(closest.id, table.ids[len(shared)])
        if self.states:
            table.state = self.states.open(table.salt, tokens, hit, parted)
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
        if not (self.states and table.state):
            return Span(tokens, chain, parents, table.ids, wanted)
        return Span(
            tokens, chain, parents, table.ids, wanted, table.state.id, self.states.plan(table.state, chain)
        )

    def grow(self, table: PageTable, slots: int) -> int:
        """Makes room for `slots`, or for as many as it can. Returns the room that the table then has."""
        while len(table.pages) * PAGE_SLOTS < slots and (page := self._take()) is not None:
            self._append(table, page)
        return len(table.pages) * PAGE_SLOTS

    def shrink(self, table: PageTable, slots: int) -> None:
        """Lets go of the pages past `slots`."""
        while (len(table.pages) - 1) * PAGE_SLOTS >= slots:
            table.ids.pop()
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

    def _take(self) -> Page | None:
        if self._recycled:
            return self._recycled.pop()
        if self._untouched < self.size:
            self._untouched += 1
            return Page(self._untouched - 1)
        if not self._cached:
            return None
        page, _ = self._cached.popitem(last=False)
        self._trie.unlink(page)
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
        elif page.users == 0:
            self._cached[page] = None
