"""Runs the drafters that earn their time, and teaches them from what was emitted."""

import logging
import time
from collections import Counter
from collections.abc import Callable
from collections.abc import Sequence as Several
from dataclasses import dataclass, field

from longstride import _native
from longstride.cache import PagePool
from longstride.engine.sequence import Sequence
from longstride.engine.work import Work
from longstride.speculation.drafters import ROOT, Draft, Drafter, DraftSubject, DraftTree, StepBudget
from longstride.speculation.planner import Load, Planner

_log = logging.getLogger("longstride")

_ALLOWANCE = 0.02  # of a plain step: the most that a useless drafter can cost in the long run
_FIRST_CREDIT_STEPS = 3
_MAX_CREDIT_STEPS = 10
# A huge grammar is slow to copy. Pruning stops after this share of a plain step, or this long if more.
_PRUNING_SHARE = 0.05
_PRUNING_SECONDS = 0.002

_FAULTS = (Exception, SystemExit)


@dataclass
class _Account:
    """A drafter pays for its calls from the time it saves and a small allowance, and rests while in debt."""

    drafter: Drafter
    credit: float  # seconds
    working: bool = False  # in this step
    dropped_for: set[DraftSubject] = field(default_factory=set)

    def drop(self, subject: DraftSubject, error: BaseException) -> None:
        self.dropped_for.add(subject)
        _log.warning("Drafter '%s' failed, and is off for this request: %r", self.drafter.name, error)


class Speculator:
    def __init__(self, drafters: Several[Drafter], planner: Planner, max_nodes: int) -> None:
        self.planner = planner
        self.drafted: Counter[str] = Counter({drafter.name: 0 for drafter in drafters})
        self.accepted: Counter[str] = self.drafted.copy()
        self._accounts = [
            _Account(drafter, _FIRST_CREDIT_STEPS * planner.costs.of_rows(1)) for drafter in drafters
        ]
        self._max_nodes = max_nodes
        # Guesses that the output has not yet contradicted: each a tree, and the node reached in it.
        self._open_guesses: dict[Sequence, list[tuple[DraftTree, int]]] = {}

    def draft(self, batch: list[Work], max_rows: int, pool: PagePool) -> None:
        """Hangs the guesses that are worth checking off each decoding sequence."""
        decoding = [work for work in batch if work.decoding]
        willing = [w for w in decoding if w.sequence.request.params.speculate and w.sequence.tokens_left > 1]
        if not willing:
            return
        rows = sum(work.count for work in batch)
        load = Load(len(decoding), sum(len(work.sequence.tokens) for work in decoding), rows, max_rows - rows)
        drafts = [
            Draft(work.sequence, self._max_nodes, work.sequence.tokens_left - 1, pool=pool)
            for work in willing
        ]
        plain, budget = self.planner.plain_seconds(load), self.planner.budget(load)
        for account in self._accounts:
            account.credit = min(account.credit + _ALLOWANCE * plain, _MAX_CREDIT_STEPS * plain)
            account.working = account.credit > 0
            if account.working:
                _call(account, account.drafter.prepare, drafts, budget)
                start = time.perf_counter()
                _call(account, account.drafter.propose, drafts, budget)
                account.credit -= time.perf_counter() - start

        deadline = time.perf_counter() + max(_PRUNING_SHARE * plain, _PRUNING_SECONDS)
        for draft in drafts:
            if draft.subject.constraint and draft.subject.constraint.needs_mask:
                draft.prune(budget.floor, deadline)

        plan = self.planner.plan(drafts, load, self._max_nodes)
        for account in self._accounts:
            account.credit += plan.savings.get(account.drafter.name, 0.0)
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

    def release(self, sequence: Sequence) -> None:
        self._open_guesses.pop(sequence, None)
        for account in self._accounts:
            try:
                account.drafter.release(sequence)
            except _FAULTS as error:
                account.drop(sequence, error)
            account.dropped_for.discard(sequence)

    def show(self, work: Work, logits: _native.Output) -> None:
        """Lets the drafters see the logits of the rows that were checked."""
        if (tree := work.tree) is None:
            return
        text, tokens = work.sequence.tokens, tree.tokens
        scored = [(text[work.end - 2], text[work.end - 1])]
        for node in work.nodes:
            parent = tree.parents[node]
            scored.append((text[work.end - 1] if parent == ROOT else tokens[parent], tokens[node]))
        for account in self._accounts:
            if account.working and work.sequence not in account.dropped_for:
                start = time.perf_counter()
                try:
                    account.drafter.observe(work.sequence, scored, logits, work.root_row)
                except _FAULTS as error:
                    account.drop(work.sequence, error)
                account.credit -= time.perf_counter() - start


def _call(
    account: _Account,
    method: Callable[[list[Draft], StepBudget], None],
    drafts: list[Draft],
    budget: StepBudget,
) -> None:
    if account.dropped_for:
        drafts = [draft for draft in drafts if draft.subject not in account.dropped_for]
    try:
        if drafts:
            method(drafts, budget)
    except _FAULTS as error:
        if len(drafts) == 1:
            account.drop(drafts[0].subject, error)
            return
        for draft in drafts:  # find whose fault it was
            _call(account, method, [draft], budget)
        if not any(draft.subject in account.dropped_for for draft in drafts):
            _log.warning(
                "Drafter '%s' failed on a batch, but on no one request: %r", account.drafter.name, error
            )
