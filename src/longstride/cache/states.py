"""The states of recurrent layers: one for each running sequence, and the rest saved for later ones.

A state sums up a whole prefix and cannot be cut, so a cached prefix is of use only up to a saved state.
They are saved where prompts tend to part: at the end of the first and last messages, where this prompt has
parted from an earlier one, before its last token, and wherever a sequence stops.
"""

from collections import OrderedDict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

_MIN_GAIN = 16  # tokens: a copy takes about as long as computing a few, and it evicts another


@dataclass(slots=True)
class State:
    """A running sequence's."""

    id: int
    stops: list[int]  # the lengths at which it is still to be saved, ascending
    saves: list[tuple[int, int]] = field(
        default_factory=list
    )  # not yet committed: a length, and the copy's id
    reached: int = 0  # once the latest pass has run


class StatePool:
    def __init__(self, size: int, copy: Callable[[int, int], None], turn_ends: Collection[int] = ()) -> None:
        self.size = size
        self._copy = copy
        self._turn_ends = turn_ends
        self._free = list(reversed(range(size)))  # memory is touched only as ids are first used
        self._saved: OrderedDict[int, tuple[str | None, list[int]]] = (
            OrderedDict()
        )  # least recently used first

    @property
    def spare(self) -> int:
        """Free or saved."""
        return len(self._free) + len(self._saved)

    def longest(self, salt: str | None, tokens: list[int], most: int) -> int:
        """The longest prefix of `tokens`, up to `most`, that has a saved state."""
        found = self._find(salt, tokens, most)
        return 0 if found is None else len(self._saved[found][1])

    def open(self, salt: str | None, tokens: list[int], start: int, parted: int) -> State:
        """A state for the first `start` tokens, as `longest` gave. Earlier sequences shared `parted`."""
        source = self._find(salt, tokens, start)
        if source is not None:
            self._saved.move_to_end(source)
        state = State(self._take(), self._stops(tokens, start, parted))
        if source is not None:  # even if it was just evicted, nothing has been written over it
            self._copy(source, state.id)
        return state

    def plan(self, state: State, end: int) -> list[tuple[int, int]]:
        """The copies to make in a pass that takes it to `end` tokens. The latest have first claim."""
        state.reached, saves = end, []
        due, state.stops = [n for n in state.stops if n <= end], [n for n in state.stops if n > end]
        while due and self.spare:
            saves.append((due.pop(), self._take()))
        state.saves += reversed(saves)
        return saves

    def commit(self, state: State, salt: str | None, tokens: list[int], count: int) -> None:
        """The state has reached `count` tokens. If its pass never ran, the copies hold nothing."""
        for length, saved in state.saves:
            self._keep(saved, salt, tokens[:length] if length <= count else [])
        state.saves = []

    def close(self, state: State, salt: str | None, tokens: list[int]) -> None:
        """`tokens` are those that it is known to hold. After a pass that failed, it holds others."""
        self.commit(state, salt, tokens, len(tokens))
        self._keep(state.id, salt, tokens if len(tokens) >= state.reached else [])

    def _stops(self, tokens: list[int], start: int, parted: int) -> list[int]:
        last = len(tokens) - 1  # a sequence always computes its last token
        turns = [at + 1 for at in range(last) if tokens[at] in self._turn_ends]
        stops = [turn for turn in turns[-1:] if turn > start]
        for stop in (parted, *turns[:1], last):
            if stop > start and all(not 0 <= stop - other < _MIN_GAIN for other in (start, *stops)):
                stops.append(stop)
        return sorted(stops)

    def _find(self, salt: str | None, tokens: list[int], most: int) -> int | None:
        best, longest = None, 0
        for state, (its_salt, held) in self._saved.items():
            length = len(held)
            if (
                longest < length <= most
                and (its_salt, held[-1]) == (salt, tokens[length - 1])
                and held == tokens[:length]
            ):
                best, longest = state, length
        return best

    def _take(self) -> int:
        return self._free.pop() if self._free else self._saved.popitem(last=False)[0]

    def _keep(self, state: int, salt: str | None, tokens: list[int]) -> None:
        twin = self._find(salt, tokens, len(tokens))
        if twin is not None and len(self._saved[twin][1]) == len(tokens):
            self._saved.move_to_end(twin)
            self._free.append(state)
        elif tokens:
            self._saved[state] = salt, tokens
        else:
            self._free.append(state)
