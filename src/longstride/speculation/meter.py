"""Measures what speculation costs, and sets the gain that each drafter brings against what it promised.

Only the meter has a clock. Gains are in seconds too: the time that accepted guesses save, less that of the
rows that checked them.
"""

import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from longstride.graph import Program
from longstride.speculation.costs import MAX_ROWS, StepCosts, time_passes
from longstride.speculation.draft import DraftSubject

ALLOWANCE = 0.01  # of the time: what may be spent to find out whether a belief still holds

_MEMORY_STEPS = 64
_READING_MEMORY_STEPS = 512  # a reading is judged once in an answer, so this is a few answers
_FIRST_TRUST = 8  # steps in which a new drafter is taken to have kept its promise
_STALL_STEPS = 10  # a drafter that overruns by more than this was interrupted


class Ratio:
    """The ratio of two sums whose terms fade with the steps, so the first after a long pause counts most."""

    def __init__(self, value: float, weight: float, memory: int = _MEMORY_STEPS) -> None:
        """`value` holds until there are terms, and then counts for `weight` of the first."""
        self.value = value
        self._weight, self._fading = weight, 1 - 1 / memory
        self._below, self._step = 0.0, 0

    def add(self, above: float, below: float, step: int) -> None:
        if below > 0:
            old = self._below * self._fading ** (step - self._step) if self._below else self._weight * below
            self._below, self._step = old + below, step
            self.value = (self.value * old + above) / self._below


@dataclass(slots=True)
class Earnings:
    """What a drafter has gained on one answer after its own time, or would have, had it read the text."""

    seconds: float = 0.0
    promised: float = 0.0  # by the first reading that was taken
    before_reading: float = 0.0


class Account:
    """What is known of one drafter."""

    def __init__(self, network: Program | None) -> None:
        self.trust = Ratio(1.0, _FIRST_TRUST)  # realised over promised gain
        self.reading_trust = Ratio(1.0, 1, _READING_MEMORY_STEPS)
        self.allowance = 0.0  # seconds, saved up since it last guessed
        self.reading_allowance = 0.0  # apart, or guessing for short prompts would keep long ones unread
        self.earnings: defaultdict[DraftSubject, Earnings] = defaultdict(Earnings)
        # A network's time follows its calibration. Any other's is in proportion to its rows, and is unknown.
        self._passes = StepCosts(time_passes(network, wanted=1)) if network else None
        self.level = Ratio(1.0, 1) if network else Ratio(0.0, 0)

    def size(self, rows: int) -> float:
        """The time of this many rows at a level of one."""
        if self._passes is None:
            return rows
        return self._passes.of_rows(min(rows, MAX_ROWS)) * max(1, rows / MAX_ROWS)

    def seconds(self, rows: int) -> float:
        return self.level.value * self.size(rows)


@dataclass(slots=True)
class Bill:
    """One drafter's work in one step."""

    account: Account
    seconds: float = 0.0
    size: float = 0.0  # as `Account.size` counts
    promised: float = 0.0


class Meter:
    def __init__(self, costs: StepCosts, clock: Callable[[], float] = time.perf_counter) -> None:
        self.costs = costs  # of the model's own pass
        self.clock = clock
        self.step = 0

    def charge(self, bill: Bill, plain_seconds: float) -> None:
        """Learns a drafter's cost from some of its work."""
        account = bill.account
        longest = 2 * account.level.value * bill.size + _STALL_STEPS * plain_seconds
        account.level.add(min(bill.seconds, longest), bill.size, self.step)

    def release(self, account: Account, subject: DraftSubject) -> None:
        """Judges a reading, now that its answer has ended. A windfall does not excuse later ones."""
        if earnings := account.earnings.pop(subject, None):
            realised = min(earnings.seconds - earnings.before_reading, earnings.promised)
            account.reading_trust.add(max(realised, 0.0), earnings.promised, self.step)
