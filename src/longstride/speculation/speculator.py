"""Runs each drafter within its time budget, and teaches it from what was emitted."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from longstride import _native
from longstride.cache import PagePool
from longstride.speculation.draft import Draft, DraftSubject
from longstride.speculation.drafters.protocol import Drafter, StepBudget
from longstride.speculation.planner import Load, Planner
from longstride.speculation.tree import ROOT, DraftTree

_log = logging.getLogger("longstride")

_ALLOWANCE = 0.02  # of a plain step: what a useless drafter's `propose` and `observe` cost in the long run
_FIRST_BUDGET_STEPS = 3
_MAX_BUDGET_STEPS = 10
# A huge grammar is slow to copy. Pruning stops after this share of a plain step, or this long if more.
_PRUNING_SHARE = 0.05
_PRUNING_SECONDS = 0.002

_FAULTS = (Exception, SystemExit)


class Work(Protocol):
    """One sequence's part of a step, as speculation sees it. `engine/work.py` describes the fields."""

    count: int
    end: int
    decoding: bool
    speculates: bool
    tree: DraftTree | None
    nodes: list[int]
    path: list[int]
    root_row: int

    @property
    def sequence(self) -> DraftSubject: ...


@dataclass
class _TimedDrafter:
    """A drafter and its time budget: what its guesses save, plus an allowance. It is skipped while that is
    spent. `prepare` is not charged, so the budget does not bound it."""

    drafter: Drafter
    seconds_left: float
    working: bool = False  # in this step
    dropped_for: set[DraftSubject] = field(default_factory=set)

    def drop(self, subject: DraftSubject, error: BaseException) -> None:
        self.dropped_for.add(subject)
        _log.warning("Drafter '%s' failed, and is off for this request: %r", self.drafter.name, error)


class Speculator:
    def __init__(self, drafters: Sequence[Drafter], planner: Planner, max_nodes: int) -> None:
        self.planner = planner
        self.drafted: Counter[str] = Counter({drafter.name: 0 for drafter in drafters})
        self.accepted: Counter[str] = self.drafted.copy()
        self._drafters = [
            _TimedDrafter(drafter, _FIRST_BUDGET_STEPS * planner.costs.of_rows(1)) for drafter in drafters
        ]
        self._max_nodes = max_nodes
        # Guesses that the output has not yet contradicted: each a tree, and the node reached in it.
        self._open_guesses: dict[DraftSubject, list[tuple[DraftTree, int]]] = {}

    def draft(self, batch: Sequence[Work], max_rows: int, pool: PagePool) -> None:
        """Hangs the guesses that are worth checking off each decoding sequence."""
        decoding = [work for work in batch if work.decoding]
        willing = [work for work in decoding if work.speculates]
        if not willing:
            return
        rows = sum(work.count for work in batch)
        load = Load(len(decoding), sum(len(work.sequence.tokens) for work in decoding), rows, max_rows - rows)
        drafts = [
            Draft(work.sequence, self._max_nodes, work.sequence.tokens_left - 1, pool=pool)
            for work in willing
        ]
        plain, budget = self.planner.plain_seconds(load), self.planner.budget(load)
        for timed in self._drafters:
            timed.seconds_left = min(timed.seconds_left + _ALLOWANCE * plain, _MAX_BUDGET_STEPS * plain)
            timed.working = timed.seconds_left > 0
            if timed.working:
                _call(timed, timed.drafter.prepare, drafts, budget)
                start = time.perf_counter()
                _call(timed, timed.drafter.propose, drafts, budget)
                timed.seconds_left -= time.perf_counter() - start

        deadline = time.perf_counter() + max(_PRUNING_SHARE * plain, _PRUNING_SECONDS)
        for draft in drafts:
            if draft.constrained:
                draft.prune(budget.floor, deadline)

        plan = self.planner.plan(drafts, load, self._max_nodes)
        for timed in self._drafters:
            timed.seconds_left += plan.savings.get(timed.drafter.name, 0.0)
        for work, draft, nodes in zip(willing, drafts, plan.nodes, strict=True):
            work.tree, work.nodes = draft.tree, nodes

    def learn(self, work: Work) -> None:
        """Scores this step's guesses, and those left open by earlier steps, against what was emitted."""
        sequence, tree = work.sequence, work.tree
        guesses = self._open_guesses.pop(sequence, [])
        if tree is not None and tree.tokens:
            guesses.append((tree, ROOT))
            for node in work.nodes:
                self.drafted[tree.drafters[node]] += 1
            for place in work.path:
                self.accepted[tree.drafters[work.nodes[place]]] += 1
        emitted = sequence.tokens[work.end :]
        still_open = [(t, reached) for t, node in guesses if (reached := t.learn(node, emitted)) is not None]
        if still_open:
            self._open_guesses[sequence] = still_open

    def release(self, sequence: DraftSubject) -> None:
        self._open_guesses.pop(sequence, None)
        for timed in self._drafters:
            try:
                timed.drafter.release(sequence)
            except _FAULTS as error:
                timed.drop(sequence, error)
            timed.dropped_for.discard(sequence)

    def show(self, work: Work, logits: _native.Output) -> None:
        """Shows the drafters the logits of the rows that were checked."""
        if (tree := work.tree) is None:
            return
        text, tokens = work.sequence.tokens, tree.tokens
        scored = [(text[work.end - 2], text[work.end - 1])]
        for node in work.nodes:
            parent = tree.parents[node]
            scored.append((text[work.end - 1] if parent == ROOT else tokens[parent], tokens[node]))
        for timed in self._drafters:
            if timed.working and work.sequence not in timed.dropped_for:
                start = time.perf_counter()
                try:
                    timed.drafter.observe(work.sequence, scored, logits, work.root_row)
                except _FAULTS as error:
                    timed.drop(work.sequence, error)
                timed.seconds_left -= time.perf_counter() - start


def _call(
    timed: _TimedDrafter,
    method: Callable[[list[Draft], StepBudget], None],
    drafts: list[Draft],
    budget: StepBudget,
) -> None:
    if timed.dropped_for:
        drafts = [draft for draft in drafts if draft.subject not in timed.dropped_for]
    try:
        if drafts:
            method(drafts, budget)
    except _FAULTS as error:
        if len(drafts) == 1:
            timed.drop(drafts[0].subject, error)
            return
        for draft in drafts:  # find whose fault it was
            _call(timed, method, [draft], budget)
        if not any(draft.subject in timed.dropped_for for draft in drafts):
            _log.warning(
                "Drafter '%s' failed on a batch, but on no one request: %r", timed.drafter.name, error
            )
