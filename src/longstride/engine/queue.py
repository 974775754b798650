"""The order in which waiting sequences start: calls take turns, and each keeps its own order."""

from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from heapq import heapify, heappop, heappush
from itertools import chain, islice

from longstride.engine.sequence import Sequence


@dataclass(slots=True)
class Ticket:
    """What the scheduler remembers of a sequence, from its arrival until it leaves."""

    call: Hashable  # equal for the prompts and samples that were asked for together
    arrival: int
    uncached: int = 0  # tokens of its prompt, as last looked up
    next_lookup: int = 0  # a step
    reached: int | None = None  # its cursor when it was last preempted
    preempted_at: int = 0  # a step
    safe_until: int = 0  # a step, before which it does not make way for a newcomer
    deposit: int = 0  # rows taken from the waste budget for its preemption, until it is seen what it lost


class Queue:
    """The waiting sequences, by call."""

    def __init__(self, tickets: dict[Sequence, Ticket]) -> None:
        self._tickets = tickets
        self._calls: dict[Hashable, OrderedDict[Sequence, None]] = {}
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Sequence]:
        return chain.from_iterable(self._calls.values())

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._tickets and sequence in self._calls.get(self._tickets[sequence].call, ())

    def add(self, sequence: Sequence, *, first: bool = False) -> None:
        waiting = self._calls.setdefault(self._tickets[sequence].call, OrderedDict())
        waiting[sequence] = None
        waiting.move_to_end(sequence, last=not first)
        self._length += 1

    def remove(self, sequence: Sequence) -> None:
        call = self._tickets[sequence].call
        del self._calls[call][sequence]
        self._length -= 1
        if not self._calls[call]:
            del self._calls[call]

    def in_order(self, running: Counter[Hashable]) -> Iterator[Sequence]:
        """Yields the sequences of the calls with the fewest running first, and among those the earliest.

        The caller may start each one, and may put back sequences of other calls.
        """
        tickets = self._tickets
        heap = [
            (running.get(call, 0), tickets[next(iter(queue))].arrival, call)
            for call, queue in self._calls.items()
        ]
        heapify(heap)
        passed: Counter[Hashable] = Counter()  # yielded, and still waiting
        while heap:
            _, arrival, call = heappop(heap)
            if sequence := next(islice(self._calls.get(call, ()), passed[call], None), None):
                yield sequence
                passed[call] += sequence in self
                heappush(heap, (running[call] + passed[call], arrival, call))

    def unserved(self, running: Counter[Hashable]) -> list[Sequence]:
        """The first sequence of each call that has none running."""
        return [next(iter(waiting)) for call, waiting in self._calls.items() if call not in running]
