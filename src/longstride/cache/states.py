"""The states of recurrent layers: one for each running sequence, and the rest saved for later ones.

A state sums up a whole prefix and cannot be cut, so a cached prefix is of use only up to a saved state.
They are saved where prompts tend to part: at the end of the first and last messages, where this prompt has
parted from an earlier one, before its last token, and wherever a sequence stops.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from longstride.cache.allocator import Allocator
from longstride.identity import PrefixKeys

_MIN_GAIN = 16  # tokens: a copy takes about as long as computing a few, and it evicts another


@dataclass(slots=True)
class State:
    """The recurrent state of a running sequence, and the copies that are to be made of it."""

    id: int
    stops: list[int]  # the lengths at which it is still to be saved, ascending
    saves: list[tuple[int, int]] = field(default_factory=list)  # uncommitted: a length, and the copy's id
    reached: int = 0  # once the latest pass has run


class StatePool(Allocator[tuple[int, bytes]]):
    """Hands out states. A saved one is cached under the length and the key of its prefix."""

    def __init__(self, size: int, copy: Callable[[int, int], None], turn_ends: Collection[int] = ()) -> None:
        super().__init__(size)
        self._copy = copy
        self._turn_ends = turn_ends

    def longest(self, keys: PrefixKeys, content: list[int], limit: int) -> int:
        """The longest prefix of `content`, up to `limit`, that has a saved state."""
        found = (n for n, key in self._cached if n <= limit and key == keys.at(content, n))
        return max(found, default=0)

    def find(self, keys: PrefixKeys, content: list[int], length: int) -> int | None:
        return self._cached.get((length, keys.at(content, length)))

    def adopt(self, state: State, keys: PrefixKeys, content: list[int], length: int) -> None:
        """Takes a state that was filled from elsewhere, up to `length`, and caches a copy if it can."""
        state.stops = [stop for stop in state.stops if stop > length]
        if self.spare:
            self._copy(state.id, copy := self._take())
            self._keep(copy, keys, content, length)

    def open(self, keys: PrefixKeys, content: list[int], start: int, parted: int) -> State:
        """Makes a state for the first `start` slots, as `longest` gave. Earlier sequences shared `parted`."""
        prefix = start, keys.at(content, start)
        if (source := self._cached.get(prefix)) is not None:
            self._cached.move_to_end(prefix)
        state = State(self._take(), self._stops(content, start, parted))
        if source is not None:  # even if it was just evicted, nothing has been written over it
            self._copy(source, state.id)
        return state

    def plan(self, state: State, end: int) -> list[tuple[int, int]]:
        """Chooses the copies to make in a pass that takes it to `end` slots. The latest have first claim."""
        state.reached, saves = end, []
        due, state.stops = [n for n in state.stops if n <= end], [n for n in state.stops if n > end]
        while due and self.spare:
            saves.append((due.pop(), self._take()))
        state.saves += reversed(saves)
        return saves

    def commit(self, state: State, keys: PrefixKeys, content: list[int], count: int) -> None:
        """Caches the copies made up to `count` slots. If their pass never ran, they hold nothing."""
        for length, saved in state.saves:
            self._keep(saved, keys, content, length if length <= count else 0)
        state.saves = []

    def close(self, state: State, keys: PrefixKeys, content: list[int], count: int) -> None:
        """Caches a state that holds `count` slots. After a pass that failed it holds others, and is freed."""
        self.commit(state, keys, content, count)
        self._keep(state.id, keys, content, count if count >= state.reached else 0)

    def _stops(self, content: list[int], start: int, parted: int) -> list[int]:
        last = len(content) - 1  # a sequence always computes its last token
        turns = [at + 1 for at in range(last) if content[at] in self._turn_ends]
        stops = [turn for turn in turns[-1:] if turn > start]
        for stop in (parted, *turns[:1], last):
            if stop > start and all(not 0 <= stop - other < _MIN_GAIN for other in (start, *stops)):
                stops.append(stop)
        return sorted(stops)

    def _keep(self, state: int, keys: PrefixKeys, content: list[int], length: int) -> None:
        prefix = length, keys.at(content, length)
        if not length or self._cached.setdefault(prefix, state) != state:  # empty, or a duplicate
            self._recycled.append(state)
        if length:
            self._cached.move_to_end(prefix)
