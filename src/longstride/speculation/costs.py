"""What a step costs on this machine, by its rows and their context: measured at load, then tracked."""

import math
from bisect import bisect_right
from itertools import accumulate

import numpy as np

from longstride.graph import Program, Span

# Row counts with a cost of their own; those between are interpolated.
_KNOTS = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20, 24, 32, 48, 64, 128, 256, 1024)
MAX_ROWS = _KNOTS[-1]
_CALIBRATION_ROWS = (16, 8, 4, 1)
_CALIBRATION_SECONDS = 0.15

_LEVEL_RATE = 0.2
_SHAPE_RATE = 0.04
_FIRST_SHAPE_RATE = 0.25  # the calibration is a few passes, any of which may have been disturbed
_SHAPE_SETTLING = 0.98
_OUTLIER = 0.25  # in log space: a step that was interrupted counts as only this much slower

# Fetching a sequence's keys and values costs about as much as attending over them with this many rows.
FETCH_ROWS = 3


class StepCosts:
    """Estimates the time of a step.

    seconds = level * shape(rows) + per_key * the sum over sequences of context * (FETCH_ROWS + rows).

    A machine's speed drifts, which moves the level. The shape learns only from the ratio between
    consecutive steps, in which the drift cancels.
    """

    def __init__(self, seconds_by_rows: dict[int, float]) -> None:
        rows = sorted(seconds_by_rows)
        seconds = list(accumulate((seconds_by_rows[count] for count in rows), max))
        beyond = seconds[-1] * MAX_ROWS / rows[-1] * 0.9  # by then, arithmetic is nearly all of it
        self._shape: list[float] = np.interp(_KNOTS, [*rows, MAX_ROWS], [*seconds, beyond]).tolist()
        self._places = [_place(count) for count in range(MAX_ROWS + 1)]
        self._level = 1.0
        self._shape_rate = _FIRST_SHAPE_RATE
        self._previous: tuple[int, float] | None = None
        self.per_key = 0.0

    @classmethod
    def measure(cls, program: Program) -> "StepCosts":
        return cls(time_passes(program, wanted=MAX_ROWS))

    def of_rows(self, rows: int) -> float:
        knot, along = self._places[rows]
        return self._level * (self._shape[knot] * (1 - along) + self._shape[knot + 1] * along)

    def record(self, rows: int, keys: int, seconds: float, attention_seconds: float) -> None:
        """Learns from a step. `keys` is the sum in the formula above, and `seconds` includes attention."""
        self.per_key += (attention_seconds / keys - self.per_key) * _LEVEL_RATE
        seconds = max(seconds - attention_seconds, 1e-9)
        surprise = math.log(seconds / self.of_rows(rows))
        if self._previous is not None and self._previous[0] != rows:
            earlier_rows, earlier_seconds = self._previous
            error = _clip(surprise - math.log(earlier_seconds / self.of_rows(earlier_rows)))
            self._reshape(rows, error)
            self._reshape(earlier_rows, -error)
            self._shape_rate = max(self._shape_rate * _SHAPE_SETTLING, _SHAPE_RATE)
        self._level *= math.exp(_clip(surprise) * _LEVEL_RATE)
        self._previous = rows, seconds

    def _reshape(self, rows: int, error: float) -> None:
        """Moves the knots around `rows`, and their neighbours a little, so that rare counts keep up."""
        knot, along = self._places[rows]
        for index in range(max(knot - 2, 0), min(knot + 4, len(_KNOTS))):
            nearness = max(0.0, 1 - abs(index - knot - along) / 2.5)
            self._shape[index] *= math.exp(error * self._shape_rate * nearness)
        self._shape = list(accumulate(self._shape, max))


def time_passes(program: Program, wanted: int) -> dict[int, float]:
    """Times a few passes, by their rows. They write over page 0 and state 0, so the cache must be empty."""
    best = dict.fromkeys((min(rows, program.max_rows) for rows in _CALIBRATION_ROWS), math.inf)
    spent = 0.0
    for _ in range(3):
        for rows in best:
            # Equal tokens would all choose the same experts, and so make rows look cheaper than they are.
            tokens = [row * program.vocabulary // (2 * rows) for row in range(rows)]
            program.run([Span(tokens, rows, (), (0,), min(rows, wanted), window_pages=(0,))])
            best[rows] = min(best[rows], sum(program.seconds))
            spent += sum(program.seconds)
        if spent > _CALIBRATION_SECONDS:
            break
    return best


def _place(rows: int) -> tuple[int, float]:
    knot = min(max(bisect_right(_KNOTS, rows) - 1, 0), len(_KNOTS) - 2)
    return knot, (rows - _KNOTS[knot]) / (_KNOTS[knot + 1] - _KNOTS[knot])


def _clip(error: float) -> float:
    return max(-_OUTLIER, min(error, _OUTLIER))
