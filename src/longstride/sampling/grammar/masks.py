"""Fills the masks for one level of a batch's walk: a bit for each token, from the low bit of an int32."""

import time
from collections.abc import Sequence

import numpy as np
from llguidance import LLExecutor
from llguidance.numpy import fill_next_token_bitmask, fill_next_token_bitmask_par
from numpy.typing import NDArray

from longstride.errors import GenerationError
from longstride.sampling.grammar.constraint import Constraint

# Every stream waits for the slowest mask. An ordinary one takes well under a millisecond.
_SLOW_SECONDS = 0.05
_MAX_OVERRUN_SECONDS = 1.0


class MaskFiller:
    def __init__(self, vocabulary: int, sequences: int, threads: int) -> None:
        self._masks = np.zeros((sequences, -(-vocabulary // 32)), np.int32)
        self._threads = threads
        self._executor: LLExecutor | None = None

    def fill(self, constraints: Sequence[Constraint | None]) -> None:
        """Starts a mask for each constraint, which `take` then gives."""
        matchers = [
            (constraint, row, matcher)
            for row, constraint in enumerate(constraints)
            if constraint and (matcher := constraint.matcher)
        ]
        if not matchers:
            return
        together = [entry for entry in matchers if entry[0].slow_seconds is None]
        if len(together) > 1 and self._threads > 1:
            matchers = [entry for entry in matchers if entry[0].slow_seconds is not None]
            self._executor = self._executor or LLExecutor(self._threads)
            start = time.perf_counter()
            fill_next_token_bitmask_par(self._executor, [(m, row) for _, row, m in together], self._masks)
            if time.perf_counter() - start > _SLOW_SECONDS * len(together):
                for constraint, _, _ in together:  # from now on they are timed one by one
                    constraint.slow_seconds = 0.0
        for constraint, row, matcher in matchers:
            start = time.thread_time()
            fill_next_token_bitmask(matcher, self._masks, row)
            if (overrun := time.thread_time() - start - _SLOW_SECONDS) > 0:
                constraint.slow_seconds = (constraint.slow_seconds or 0.0) + overrun

    def take(self, constraint: Constraint | None, row: int) -> NDArray[np.int32] | None:
        """The mask of the constraint at `row`, valid until the next `fill`. None allows every token."""
        if constraint is None or not constraint.needs_mask:
            return None
        if (constraint.slow_seconds or 0.0) > _MAX_OVERRUN_SECONDS:
            raise GenerationError("The grammar is too slow to follow, and was holding up other requests.")
        mask: NDArray[np.int32] = self._masks[row]
        constraint.finish_mask(mask)
        return mask
