"""Guesses from a smaller model with the same vocabulary."""

from collections.abc import Sequence

from longstride.cache import PagePool
from longstride.graph import Program, Span
from longstride.speculation.draft import Draft, DraftSubject
from longstride.speculation.drafters.expected_gain import ExpectedGain
from longstride.speculation.drafters.model_cache import DraftState
from longstride.speculation.drafters.protocol import StepBudget
from longstride.speculation.drafters.scoring import ScoringDrafter

_SHORT_GAP = 16  # tokens that ride along with a pass; more are read beforehand
_MAX_READ = 1024  # in one step, so that other streams do not stall
_RATE = 0.1  # of the running mean


class ModelDrafter(ScoringDrafter):
    name = "model"

    def __init__(self, program: Program, pool: PagePool, context: int) -> None:
        super().__init__(program, level_by_level=False)
        self.pool = pool
        self._context = context
        self._states: dict[DraftSubject, DraftState] = {}
        self._expected_gain = ExpectedGain()

    def prepare(self, drafts: Sequence[Draft], budget: StepBudget) -> None:
        """Reads prompts. That delays nobody's first token, and is done only if the answer should repay it."""
        drafting = {draft.subject for draft in drafts}
        for idle in self._states.values():
            if idle.subject not in drafting:  # preempted or paused, and others may need its pages
                idle.close()
        self._expected_gain.watch(drafts, budget, self._seconds(len(drafts)))
        rows = 0 if budget.prefilling else _MAX_READ
        for draft in drafts:
            state = self._state(draft.subject)
            if state is None or state.gap <= _SHORT_GAP:
                continue
            if self._expected_gain.saving(draft.subject, self._row_seconds) <= state.gap * self._row_seconds:
                continue
            while count := min(state.gap - 1, self._program.max_rows, rows):
                rows -= count
                if not self._run([state.reading(count)]):
                    return
                if count > _SHORT_GAP:
                    self._row_seconds += (sum(self._program.seconds) / count - self._row_seconds) * _RATE
            state.share()

    def release(self, subject: DraftSubject) -> None:
        if (state := self._states.pop(subject, None)) is not None:
            state.close()
            self._expected_gain.finish(subject)

    def _scratch(self, draft: Draft) -> DraftState | None:
        state = self._state(draft.subject)
        return state if state is not None and state.gap <= _SHORT_GAP else None

    def _state(self, subject: DraftSubject) -> DraftState | None:
        """Brings a sequence's draft state up to date. Returns None while it has no room, or is on disk."""
        if (state := self._states.get(subject)) is None:
            state = self._states[subject] = DraftState(subject, self._program, self.pool)
        if (
            len(subject.tokens) < self._context
            and max(subject.tokens[state.cursor :], default=0) < self._program.vocabulary
            and state.sync()
        ):
            return None if state.restoring else state
        state.close()
        return None

    def _run(self, spans: list[Span]) -> bool:
        """Runs a pass. If it fails, cursors have run ahead of the cache, so all states start again."""
        done = False
        try:
            done = self._program.run(spans)
        finally:
            for state in () if done else self._states.values():
                state.close(keep=False)
        return done
