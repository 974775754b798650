"""Decides which sequences get rows in a step, and finds their pages.

There are no phases. A sequence's gap is the number of its tokens that are not in the cache: a gap of one
is decoding, and a longer one is prefill, which is cut into chunks. Every decoding sequence gets its row
every step. Prompts share what is left, and get less while others decode, so that streams keep flowing.

A sequence is admitted, first come first served, when the cache has room for all its tokens. If a decoding
sequence then needs a page and there is none, the youngest is preempted: it goes back to the front of the
queue, and its pages to the prefix cache, from which it later recovers whatever has survived. One sequence
always fits, so the oldest always advances.
"""

from collections import OrderedDict
from dataclasses import dataclass
from itertools import islice

from longstride.cache import PAGE_SLOTS, PagePool
from longstride.engine.sequence import Sequence


@dataclass(frozen=True)
class Limits:
    sequences: int = 64
    prefill_rows: int = 128  # past two of the kernels' blocks of rows, longer chunks are no faster
    prefill_rows_beside_decoding: int = 56
    prompts: int = 4  # long prompts in progress at once
    draft_nodes: int = 32  # for each sequence

    @property
    def rows(self) -> int:
        return self.sequences + self.prefill_rows


class Scheduler:
    def __init__(self, pool: PagePool, limits: Limits) -> None:
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.running: list[Sequence] = []  # oldest first
        self.preemptions = 0
        self._pool = pool
        self._limits = limits

    def schedule(self) -> list[tuple[Sequence, int]]:
        """Chooses the step's sequences, and how many tokens each feeds. All have pages for those."""
        for sequence in self.running:  # preemption shortens the list from its end
            while self._pool.grow(sequence.table, len(sequence.tokens)) < len(sequence.tokens):
                if self._preempt_youngest() is sequence:
                    break
        if self.waiting:
            self._admit()
        decoding = [(sequence, 1) for sequence in self.running if _gap(sequence) == 1]
        if len(decoding) == len(self.running):
            return decoding
        rows = self._limits.prefill_rows
        return decoding + self._share_prefill(
            min(rows, self._limits.prefill_rows_beside_decoding) if decoding else rows
        )

    def remove(self, sequence: Sequence) -> None:
        """Takes a sequence out, wherever it is. What it has computed stays in the prefix cache."""
        if sequence in self.waiting:
            del self.waiting[sequence]
        elif sequence in self.running:
            self.running.remove(sequence)
            self._pool.close(sequence.table, sequence.tokens, sequence.cursor)
            sequence.cursor, sequence.walked = 0, False

    def _preempt_youngest(self) -> Sequence:
        youngest = self.running[-1]
        self.remove(youngest)
        self.waiting[youngest] = None
        self.waiting.move_to_end(youngest, last=False)
        self.preemptions += 1
        return youngest

    def _admit(self) -> None:
        limits = self._limits
        prefilling = self._prefilling()
        for sequence in list(islice(self.waiting, limits.sequences - len(self.running))):
            if len(prefilling) >= limits.prompts and sum(map(_gap, prefilling)) >= limits.prefill_rows:
                return
            if any(_is_about_to_compute(other, sequence) for other in prefilling):
                continue
            # A spare page for each running sequence, or the newcomer would be preempted at once.
            hit = self._pool.open(
                sequence.table, sequence.tokens, sequence.first_wanted_row, len(self.running)
            )
            if hit is None:
                return
            del self.waiting[sequence]
            self.running.append(sequence)
            sequence.cursor = hit
            if sequence.cached_tokens is None:
                sequence.cached_tokens = hit
            if _gap(sequence) > 1:
                prefilling.append(sequence)

    def _share_prefill(self, rows: int) -> list[tuple[Sequence, int]]:
        """Gives half the rows to the oldest prompt and the rest to the shortest, so neither starves."""
        prefilling = self._prefilling()
        shares = dict.fromkeys(prefilling, 0)
        shares[prefilling[0]] = min(_gap(prefilling[0]), (rows + 1) // 2)
        rows -= shares[prefilling[0]]
        for sequence in sorted(prefilling, key=_gap):
            more = min(rows, _gap(sequence) - shares[sequence])
            shares[sequence] += more
            rows -= more
        return [(sequence, count) for sequence, count in shares.items() if count]

    def _prefilling(self) -> list[Sequence]:
        return [sequence for sequence in self.running if _gap(sequence) > 1]


def _gap(sequence: Sequence) -> int:
    return len(sequence.tokens) - sequence.cursor


def _is_about_to_compute(other: Sequence, sequence: Sequence) -> bool:
    """Whether `sequence` would save work by waiting for `other`, as the samples of one prompt do."""
    end = other.cursor + PAGE_SLOTS // 2
    return (
        end <= sequence.first_wanted_row
        and other.table.keys.namespace == sequence.table.keys.namespace
        and other.tokens[:end] == sequence.tokens[:end]
    )
