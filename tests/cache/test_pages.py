"""The page pool under random use, over a store that knows which prefix each slot was computed from."""

import random
from collections import Counter
from dataclasses import dataclass

import pytest

from longstride.cache import PAGE_SLOTS, PagePool, PageTable, pages_for
from longstride.cache.windows import WindowPool


class Store:
    def __init__(self, pages):
        self.pages = pages
        self.slots = [[None] * PAGE_SLOTS for _ in range(pages)]

    def copy_page(self, source, target):
        self.slots[target] = list(self.slots[source])

    def write(self, ids, user, end, room):
        for slot in range(user.cursor, room):  # past `end`, as rejected guesses do
            page = self.slots[ids[slot // PAGE_SLOTS]]
            page[slot % PAGE_SLOTS] = user.prefix(slot) if slot < end else "rejected"


@dataclass(eq=False)
class User:
    table: PageTable
    tokens: list
    cursor: int = 0

    def prefix(self, slot):
        return self.table.keys.namespace, bytes(self.tokens[: slot + 1])


class World:
    def __init__(self, rng, pages):
        self.rng, self.store = rng, Store(pages)
        self.pool = PagePool(self.store)
        self.users, self.shared, self.seen = [], [], Counter()

    def arrive(self):
        rng, pool = self.rng, self.pool
        start = rng.choice(self.shared)[1][: rng.randrange(130)] if self.shared else []
        tokens = start + rng.choices(range(2), k=rng.choice([1, 3, 40]))
        user = User(PageTable(rng.choice([None, None, "salt"])), tokens)
        reusable, before = rng.choice([len(tokens) - 1, rng.randrange(len(tokens))]), (pool.free, pool.cached)
        hit = pool.open(user.table, tokens, reusable, rng.randrange(2))
        if hit is None:
            assert not user.table.ids and (pool.free, pool.cached) == before
            self.seen["refused"] += 1
            return
        assert len(user.table.ids) == pages_for(len(tokens))
        matches = [common(tokens, text) for salt, text in self.shared if salt == user.table.keys.namespace]
        best = min(reusable, max(matches, default=0))
        assert hit <= best
        self.seen["hit" if hit == best else "lost"] += best > 0
        user.cursor = hit
        self.users.append(user)

    def advance(self, user):
        rng, table = self.rng, user.table
        if user.cursor == len(user.tokens):
            user.tokens += rng.choices(range(2), weights=[9, 1], k=rng.randint(1, 12))
        room = self.pool.grow(table, len(user.tokens) + rng.randrange(40))
        del user.tokens[room:]
        end = min(len(user.tokens), user.cursor + rng.randint(1, 50))
        self.write(user, end, room)
        user.cursor = end
        self.pool.shrink(table, len(user.tokens))
        if rng.random() < 0.7:
            self.share(user)

    def write(self, user, end, room):
        self.store.write(user.table.ids, user, end, room)

    def share(self, user):
        self.pool.share(user.table, user.tokens, user.cursor)
        self.shared.append((user.table.keys.namespace, user.tokens[: user.cursor]))

    def leave(self, user):
        self.share(user)
        self.pool.shrink(user.table, 0)
        self.users.remove(user)

    def run(self, steps):
        for _ in range(steps):
            chance = self.rng.random()
            if not self.users or (chance < 0.25 and len(self.users) < 5):
                self.arrive()
            else:
                (self.advance if chance < 0.8 else self.leave)(self.rng.choice(self.users))
            self.check()
        for user in list(self.users):
            self.leave(user)
        self.check()

    def check(self):
        held = {page for user in self.users for page in user.table.ids}
        assert len(held) + self.pool.free + self.pool.cached == self.pool.size
        for user in self.users:
            slots = [slot for page in user.table.ids for slot in self.store.slots[page]]
            assert slots[: user.cursor] == [user.prefix(slot) for slot in range(user.cursor)]


class SlidingWorld(World):
    """With a second store, for layers that read `reach` slots back."""

    ROWS = 62  # a chunk and its guesses

    def __init__(self, rng, pages, reach, further):
        super().__init__(rng, pages)
        most = (reach + self.ROWS) // PAGE_SLOTS + 3
        self.reach, self.window_store = reach, Store(most + further)
        self.pool.windows = WindowPool(self.window_store, reach, most)

    def advance(self, user):
        if user.cursor == len(user.tokens) and self.rng.random() < 0.3:  # past what a table books
            user.tokens += [0] * 150
        super().advance(user)

    def write(self, user, end, room):
        super().write(user, end, room)
        nodes = min(room, user.cursor + self.ROWS) - end
        if rows := end + nodes - user.cursor:
            span = self.pool.span(user.table, [0] * rows, end, [-1] * nodes, 0)
            self.window_store.write(span.window_pages, user, end, end + nodes)

    def check(self):
        super().check()
        windows, held = self.pool.windows, set()
        for user in self.users:
            window = user.table.window
            held.update(window.ids[window.start : window.stop])
            for slot in range(max(0, user.cursor - self.reach), user.cursor):
                page = self.window_store.slots[window.ids[slot // PAGE_SLOTS]]
                assert page[slot % PAGE_SLOTS] == user.prefix(slot)
        assert windows.size - windows.spare == len(held) <= windows.booked <= windows.size
        assert self.users or not windows.booked


def common(a, b):
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


@pytest.mark.parametrize("pages", [3, 6, 12])
@pytest.mark.parametrize("seed", range(3))
def test_every_table_reads_its_own_prefix_in_a_crowded_pool(seed, pages):
    world = World(random.Random(seed), pages)
    world.run(400)
    assert set(+world.seen) == {"hit", "lost", "refused"}

    # Whatever is cached can be taken back, and then no salt has left anything behind.
    assert world.pool.grow(PageTable(), 1000 * PAGE_SLOTS) == pages * PAGE_SLOTS
    assert not world.pool._trie._roots


@pytest.mark.parametrize(("pages", "further"), [(12, 9), (60, 0), (60, 9)])
@pytest.mark.parametrize("reach", [8, 32, 70])
def test_every_table_reads_its_own_window_in_a_crowded_pool(reach, pages, further):
    world = SlidingWorld(random.Random(reach), pages, reach, further)
    world.run(400)
    assert set(+world.seen) == {"hit", "lost", "refused"}


@pytest.mark.parametrize("seed", range(3))
def test_a_roomy_pool_always_finds_the_longest_prefix(seed):
    world = World(random.Random(seed), pages=1000)
    world.run(400)
    assert set(+world.seen) == {"hit"}


def test_sequences_that_computed_the_same_pages_end_up_sharing_them():
    pool, tokens = PagePool(Store(8)), [1] * (2 * PAGE_SLOTS)
    tables = [PageTable(), PageTable()]
    assert [pool.open(table, tokens, len(tokens) - 1) for table in tables] == [0, 0]
    for table in tables:
        pool.share(table, tokens, len(tokens))
    assert tables[0].ids == tables[1].ids
    assert pool.free == 6
