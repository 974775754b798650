"""Guesses from a smaller model with the same vocabulary."""

from collections.abc import Iterator, Sequence
from functools import partial

from longstride.cache import PagePool
from longstride.graph import Program, Span
from longstride.speculation.draft import Draft, DraftSubject
from longstride.speculation.drafters.model_cache import DraftState
from longstride.speculation.drafters.protocol import Offer
from longstride.speculation.drafters.scoring import ScoringDrafter, expected_under
from longstride.speculation.tree import ROOT

_SHORT_GAP = 16  # tokens that ride along with a pass; more are read beforehand


class ModelDrafter(ScoringDrafter):
    name = "model"

    def __init__(self, program: Program, pool: PagePool, context: int) -> None:
        super().__init__(program, level_by_level=False)
        self.pool = pool
        self._context = context
        self._states: dict[DraftSubject, DraftState] = {}
        self._ready: dict[DraftSubject, DraftState] = {}  # those that have room in this step

    def offers(self, drafts: Sequence[Draft], floor: float) -> Iterator[Offer]:
        drafting = {draft.subject for draft in drafts}
        for idle in self._states.values():
            if idle.subject not in drafting:  # preempted or paused, and others may need its pages
                idle.close()
        self._ready = {draft.subject: state for draft in drafts if (state := self._state(draft.subject))}
        room = self._program.max_rows  # in one step, so that no stream stalls and no new request waits
        for draft in drafts:
            if (state := self._ready.get(draft.subject)) and state.gap > _SHORT_GAP and room:
                gap, part = state.gap, min(state.gap - 1, room)
                read = partial(self._read, state, part)
                yield Offer(read, [draft], gap - 1, [expected_under(draft.tree, ROOT)], reading=part)
                room -= gap - state.gap
        yield from super().offers(drafts, floor)

    def release(self, subject: DraftSubject) -> None:
        if (state := self._states.pop(subject, None)) is not None:
            state.close()
        self._ready.pop(subject, None)

    def _scratch(self, draft: Draft) -> DraftState | None:
        state = self._ready.get(draft.subject)
        return state if state is not None and state.gap <= _SHORT_GAP else None

    def _read(self, state: DraftState, count: int) -> None:
        if self._run([state.reading(count)]):
            state.share()

    def _state(self, subject: DraftSubject) -> DraftState | None:
        """Brings a sequence's draft state up to date. Returns None while it has no room, or is on disk."""
        if (state := self._states.get(subject)) is None:
            state = self._states[subject] = DraftState(subject, self._program, self.pool)
        # A picture's token may be one that only the target has.
        text_start = max([state.cursor, *(grid.end for grid in subject.table.grids[-1:])])
        if (
            len(subject.tokens) < self._context
            and max(subject.tokens[text_start:], default=0) < self._program.vocabulary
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
            if not done:
                self._ready = {}
                for state in self._states.values():
                    state.close(keep=False)
        return done
