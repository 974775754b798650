"""Decides which sequences get rows in a step, and finds their pages.

There are no phases. A sequence's gap is the number of its tokens that are not in the cache: a gap of one
is decoding, and a longer one is prefill, which is cut into chunks. Every decoding sequence gets its row
every step. Prompts share what is left, and get less while others decode, so that streams keep flowing.

A sequence is admitted in the queue's order, when there is a place and the cache has room for all its tokens.
If a decoding sequence then needs a page and there is none, the youngest is preempted: it goes back to the
queue, and its pages to the prefix cache, from which it later recovers whatever has survived. One sequence
always fits, so the oldest always advances.

A request with little to read does not wait for that. It starts at once in one of a few express places, and
keeps it for a turn, or for longer if nobody else wants it. If the cache is full, a long request makes way.
Two rules stop that from thrashing. Nobody makes way twice without a fair run in between. And what is computed
twice for a newcomer whose answer may be long comes out of a small budget.

A prompt is read only as far as its pictures have been encoded, which happens on another thread.
"""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from itertools import count, islice

from longstride.cache import PAGE_SLOTS, PagePool
from longstride.engine.queue import Queue, Ticket
from longstride.engine.sequence import Sequence

_SHORT_PROMPT = 256  # uncached tokens: a few steps' worth
_FEW_STEPS = 3
_CROWD = 16  # short requests, waiting
_TURN = 32  # tokens of an answer
_LOOKUP_STEPS = 32  # between looks at how much of a waiting prompt is cached
# The waste budget, in rows. It grows by a share of each step, whose fixed cost is about that of 16 rows.
_MAX_WASTE = 512
_WASTE_SHARE = 0.01
_STEP_ROWS = 16
_ROWS_PER_EXPERT = 32
_MAX_PREFILL_ROWS = 512  # a new request waits for the chunk in progress


@dataclass(frozen=True)
class Limits:
    sequences: int = 64  # in ordinary places
    express_places: int = 8  # half are kept for requests whose `max_tokens` is within a turn
    prefill_rows: int = 128  # two of the kernels' blocks of rows: a dense model is no faster with more
    prefill_rows_beside_decoding: int = 56
    prompts: int = 4  # long prompts in progress at once
    draft_nodes: int = 32  # for each sequence

    @classmethod
    def for_sparsity(cls, sparsity: float) -> "Limits":
        """Returns the limits for a model in which a row uses one in `sparsity` of a layer's experts.

        An expert gets only that share of a chunk, and needs enough rows to repay the reading of its weights.
        """
        return cls(
            prefill_rows=max(cls.prefill_rows, min(int(_ROWS_PER_EXPERT * sparsity), _MAX_PREFILL_ROWS))
        )

    @property
    def rows(self) -> int:
        return self.sequences + self.prefill_rows


class Scheduler:
    def __init__(self, pool: PagePool, limits: Limits) -> None:
        self._tickets: dict[Sequence, Ticket] = {}
        self.waiting = Queue(self._tickets)
        self.running: list[Sequence] = []  # oldest first
        self.preemptions = 0
        self._pool = pool
        self._limits = limits
        self._express: set[Sequence] = set()  # of those running
        self._running_by_call: Counter[Hashable] = Counter()
        self._arrivals = count()
        self._step = 0
        self._waste_budget = float(_MAX_WASTE)

    def add(self, sequence: Sequence, call: Hashable) -> None:
        """Queues a sequence. Those with the same `call` share one turn in the queue."""
        if sequence not in self._tickets:
            self._tickets[sequence] = Ticket(call, next(self._arrivals))
            self.waiting.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Takes a sequence out, wherever it is. What it has computed stays in the prefix cache."""
        if sequence in self.waiting:
            self.waiting.remove(sequence)
            self._settle(self._tickets[sequence], 0)
        elif sequence in self._tickets:
            self._stop(sequence)
        self._tickets.pop(sequence, None)

    def schedule(self) -> list[tuple[Sequence, int]]:
        """Chooses the step's sequences, and how many tokens each feeds. All have pages for those."""
        self._step += 1
        self._poll_restores()
        self._grow()
        if self.waiting or self._express:
            self._admit()
        batch = [(sequence, 1) for sequence in self.running if _gap(sequence) == 1]
        readable = {one: count for one in self._prefilling() if (count := _readable(one))}
        limits = self._limits
        if readable:
            rows = min(limits.prefill_rows, limits.prefill_rows_beside_decoding if batch else limits.rows)
            batch += _with_whole_tiles(_share_prefill(readable, rows))
        earned = _WASTE_SHARE * (_STEP_ROWS + sum(rows for _, rows in batch))
        self._waste_budget = min(self._waste_budget + earned, _MAX_WASTE)
        return batch

    def _poll_restores(self) -> None:
        """Moves on the sequences that are being read from the disk cache. They get no rows meanwhile."""
        for sequence, restore in [(one, one.table.restore) for one in self.running if one.table.restore]:
            if not restore.poll():
                continue
            if restore.count is None:
                self._stop(sequence)
                self.waiting.add(sequence, first=True)
            else:
                _begin_at(sequence, restore.count)

    def _grow(self) -> None:
        """Finds a page for each sequence that needs one. Those in an express turn are preempted late."""
        for sequence in [one for one in self.running if len(one.table.ids) * PAGE_SLOTS < len(one.tokens)]:
            length = len(sequence.tokens)
            while sequence not in self.waiting and self._pool.grow(sequence.table, length) < length:
                others = [one for one in self.running[1:] if not self._has_turn(one)]
                youngest = self.running[-1]
                victim = others[-1] if others and self._may_waste(youngest) else youngest
                self._preempt(victim, charged=victim is not youngest and not _is_brief(youngest))

    def _admit(self) -> None:
        if has_room := self._admit_in_order():
            for sequence in self._decoding_express()[: self._free_places()]:
                self._express.remove(sequence)
        elif len(self._express) == len(self.running):  # they alone keep the next in line out, so they drain
            for sequence in self._decoding_express():
                if not self._has_turn(sequence):
                    self._preempt(sequence, charged=True)
            self._admit_in_order()
            return
        short = sorted(self._short(self.waiting.unserved(self._running_by_call)), key=self._size)
        if len(short) > _CROWD and not has_room:  # passing one's equals would only churn the cache
            usual = self._size(short[len(short) // 2])
            short = [one for one in short if 8 * self._size(one) <= usual]
        for sequence in short:
            if not self._admit_express(sequence):
                return

    def _admit_in_order(self) -> bool:
        """Fills the ordinary places. Returns False if the next in line is waiting for room in the cache."""
        limits, prefilling = self._limits, self._prefilling()
        for sequence in islice(self.waiting.in_order(self._running_by_call), self._free_places() + 1):
            gaps = [_gap(one) for one in prefilling if one not in self._express]
            if len(gaps) >= limits.prompts and sum(gaps) >= limits.prefill_rows:
                break
            if any(_is_about_to_compute(other, sequence) for other in prefilling):
                continue
            if not (self._free_places() or self._take_place_for(sequence)):
                break
            # A spare page for each running sequence, or the newcomer would be preempted at once.
            if not self._start(sequence, len(self.running)):
                return False
            prefilling = self._prefilling()
        return True

    def _take_place_for(self, sequence: Sequence) -> bool:
        """Frees a place for a call that has none, from the call that has the most."""
        call, held = self._running_by_call.most_common(1)[0]
        if held < 2 or self._running_by_call[self._tickets[sequence].call] or self._short([sequence]):
            return False
        ordinary = (one for one in self.running if one not in self._express)
        return self._make_way(sequence, [one for one in ordinary if self._tickets[one].call == call])

    def _admit_express(self, sequence: Sequence) -> bool:
        """Starts a short request out of order. Returns False if there is no way to."""
        nearly_read = (other for other in self._prefilling() if _gap(other) <= _SHORT_PROMPT)
        if any(_is_about_to_compute(other, sequence) for other in nearly_read):
            return True
        rivals = [one for one in self._express if _is_brief(one) == _is_brief(sequence)]
        if len(rivals) >= self._limits.express_places // 2 and not self._make_way(
            sequence, [one for one in self.running if one in rivals]
        ):
            return _is_brief(sequence)  # the other kind may still have a place
        spare = 1 if self._may_waste(sequence) else self._limits.sequences
        while not self._start(sequence, min(spare, len(self.running))):
            if not self._make_way(sequence, self.running):
                return False
        self._express.add(sequence)
        return True

    def _make_way(self, newcomer: Sequence, candidates: list[Sequence]) -> bool:
        """Preempts the youngest candidate that is not protected, if there is one."""
        if self._may_waste(newcomer):
            for victim in reversed(candidates):
                if not self._is_protected(victim, newcomer):
                    self._preempt(victim, charged=not _is_brief(newcomer))
                    return True
        return False

    def _is_protected(self, sequence: Sequence, newcomer: Sequence) -> bool:
        """Whether a running sequence may keep what it has from a newcomer."""
        ticket = self._tickets[sequence]
        if ticket.reached is not None and (
            sequence.cursor <= ticket.reached or self._step < ticket.safe_until
        ):
            return True  # since its last preemption, it has not yet run for as long as it was set back
        if _gap(sequence) > _SHORT_PROMPT:
            return self._has_turn(sequence)
        starting = len(sequence.tokens) == sequence.prompt_length
        ending = sequence.tokens_left <= max(_FEW_STEPS, 2 * newcomer.tokens_left * _is_brief(sequence))
        later = ticket.arrival > self._tickets[newcomer].arrival and _is_in_first_turn(sequence)
        return starting or ending or later or self._has_turn(sequence)

    def _short(self, sequences: list[Sequence]) -> list[Sequence]:
        """Those that have never run, and have little to read: outright, or beside the prompts in progress."""
        gaps, prompts = sorted(map(_gap, self._prefilling())), self._limits.prompts
        limit = max(_SHORT_PROMPT, gaps[-prompts] // 4 if len(gaps) >= prompts else 0)
        new = [(one, ticket) for one in sequences if (ticket := self._tickets[one]).reached is None]
        for sequence, ticket in new:
            if self._step >= ticket.next_lookup:
                hit = self._pool.lookup(sequence.table, sequence.content, sequence.first_wanted_row)
                ticket.uncached, ticket.next_lookup = len(sequence.tokens) - hit, self._step + _LOOKUP_STEPS
        return [sequence for sequence, ticket in new if ticket.uncached <= limit]

    def _may_waste(self, newcomer: Sequence) -> bool:
        """Whether others may lose work for a newcomer. They always may for a brief one, which soon ends."""
        return self._waste_budget > 0 or _is_brief(newcomer)

    def _size(self, sequence: Sequence) -> int:
        return self._tickets[sequence].uncached + sequence.tokens_left

    def _has_turn(self, sequence: Sequence) -> bool:
        return sequence in self._express and _is_in_first_turn(sequence)

    def _start(self, sequence: Sequence, spare: int) -> bool:
        hit = self._pool.open(sequence.table, sequence.content, sequence.first_wanted_row, spare)
        if hit is None:
            return False
        ticket = self._tickets[sequence]
        self.waiting.remove(sequence)
        self.running.append(sequence)
        self._running_by_call[ticket.call] += 1
        lost = max(0, (ticket.reached or 0) - hit)
        self._settle(ticket, lost)
        catching_up = lost // self._limits.prefill_rows_beside_decoding
        ticket.safe_until = self._step + min(self._step - ticket.preempted_at, _TURN) + 2 * catching_up
        _begin_at(sequence, hit)
        return True

    def _stop(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self._express.discard(sequence)
        self._running_by_call -= Counter([self._tickets[sequence].call])
        self._pool.close(sequence.table, sequence.content, sequence.cursor)
        if sequence.pictures:
            sequence.pictures.release()
        sequence.cursor, sequence.walked = 0, False

    def _preempt(self, sequence: Sequence, *, charged: bool = False) -> None:
        """Sends a sequence back to the queue. What it loses may be `charged` to the waste budget."""
        ticket = self._tickets[sequence]
        ticket.reached, ticket.preempted_at = sequence.cursor, self._step
        ticket.deposit = min(sequence.cursor, _SHORT_PROMPT) if charged else 0
        self._waste_budget -= ticket.deposit
        self._stop(sequence)
        self.waiting.add(sequence, first=True)
        self.preemptions += 1

    def _settle(self, ticket: Ticket, lost: int) -> None:
        if ticket.deposit:
            self._waste_budget = max(self._waste_budget + ticket.deposit - lost, -_MAX_WASTE)
            ticket.deposit = 0

    def _free_places(self) -> int:
        return self._limits.sequences - len(self.running) + len(self._express)

    def _prefilling(self) -> list[Sequence]:
        return [sequence for sequence in self.running if _gap(sequence) > 1]

    def _decoding_express(self) -> list[Sequence]:
        return [sequence for sequence in self.running if sequence in self._express and _gap(sequence) == 1]


def _readable(sequence: Sequence) -> int:
    """How many of a prompt's tokens could be read now."""
    if sequence.table.restore:
        return 0
    end = len(sequence.tokens)
    if sequence.pictures:
        end = sequence.pictures.ready_until(sequence.cursor, end)
    return end - sequence.cursor


def _share_prefill(readable: dict[Sequence, int], rows: int) -> dict[Sequence, int]:
    """Gives half the rows to the oldest prompt and the rest to the shortest, so neither starves."""
    shares, oldest = dict.fromkeys(readable, 0), next(iter(readable))
    shares[oldest] = min(readable[oldest], (rows + 1) // 2)
    rows -= shares[oldest]
    for sequence in sorted(readable, key=_gap):
        more = min(rows, readable[sequence] - shares[sequence])
        shares[sequence] += more
        rows -= more
    return shares


def _with_whole_tiles(shares: dict[Sequence, int]) -> list[tuple[Sequence, int]]:
    """Ends no chunk inside a tile whose rows see one another. A pass has room for one chunk to grow."""
    may_grow = True
    for sequence, rows in shares.items():
        if rows and sequence.pictures and (tile := sequence.pictures.tile_around(sequence.cursor + rows)):
            shares[sequence] = max(0, (tile.end if may_grow else tile.start) - sequence.cursor)
            may_grow = False
    return [(sequence, count) for sequence, count in shares.items() if count]


def _begin_at(sequence: Sequence, cached: int) -> None:
    sequence.cursor = cached
    if sequence.cached_tokens is None and not sequence.table.restore:
        sequence.cached_tokens = cached


def _gap(sequence: Sequence) -> int:
    return len(sequence.tokens) - sequence.cursor


def _is_brief(sequence: Sequence) -> bool:
    """Whether it is sure to end within one turn."""
    return sequence.request.max_tokens <= _TURN


def _is_in_first_turn(sequence: Sequence) -> bool:
    return len(sequence.tokens) - sequence.prompt_length < _TURN


def _is_about_to_compute(other: Sequence, sequence: Sequence) -> bool:
    """Whether `sequence` would save work by waiting for `other`, as the samples of one prompt do."""
    end = other.cursor + PAGE_SLOTS // 2
    return (
        end <= sequence.first_wanted_row
        and other.table.keys.namespace == sequence.table.keys.namespace
        and other.content[:end] == sequence.content[:end]
    )
