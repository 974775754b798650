"""Runs a step's speculation: takes the drafters' offers that pay, and learns from what was emitted."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from longstride import _native
from longstride.cache import PagePool
from longstride.speculation.costs import FETCH_ROWS
from longstride.speculation.draft import Draft, DraftSubject
from longstride.speculation.drafters.protocol import Drafter, Offer
from longstride.speculation.meter import ALLOWANCE, Account, Bill
from longstride.speculation.planner import Load, Plan, Planner, State, StepBudget
from longstride.speculation.tree import ROOT, DraftTree

_log = logging.getLogger("longstride")

# A huge grammar is slow to copy. Pruning stops after this share of a plain step, or this long if more.
_PRUNING_SHARE = 0.05
_PRUNING_SECONDS = 0.002

_FAULTS = (Exception, SystemExit)


class Work(Protocol):
    """One sequence's part of a step, as speculation sees it. `engine/work.py` describes the fields."""

    count: int
    end: int
    walks: bool
    decoding: bool
    speculates: bool
    tree: DraftTree | None
    nodes: list[int]
    path: list[int]
    root_row: int

    @property
    def sequence(self) -> DraftSubject: ...


@dataclass
class _Member:
    """A drafter, and what the speculator keeps on it."""

    drafter: Drafter
    account: Account
    dropped_for: set[DraftSubject] = field(default_factory=set)

    def drop(self, subject: DraftSubject, error: BaseException) -> None:
        self.dropped_for.add(subject)
        _log.warning("Drafter '%s' failed, and is off for this request: %r", self.drafter.name, error)


@dataclass(slots=True)
class _Turn:
    """One drafter's guessing in one step, and the plans before and after it."""

    member: _Member
    bill: Bill
    before: Plan
    after: Plan
    served: Sequence[Draft] = ()


class Speculator:
    """Drafters go in their order, cheapest first, since each builds on the guesses that are there."""

    def __init__(self, drafters: Sequence[Drafter], planner: Planner, max_nodes: int) -> None:
        self.planner = planner
        self.drafted: Counter[str] = Counter({drafter.name: 0 for drafter in drafters})
        self.accepted: Counter[str] = self.drafted.copy()
        self.steps = Counter({(drafter.name, state.value): 0 for drafter in drafters for state in State})
        self._drafters = [_Member(drafter, Account(drafter.network)) for drafter in drafters]
        self._max_nodes = max_nodes
        # Guesses that the output has not yet contradicted: each a tree, and the node reached in it.
        self._open_guesses: dict[DraftSubject, list[tuple[DraftTree, int]]] = {}
        # Of the step in progress.
        self._budget: StepBudget | None = None
        self._turns: list[_Turn] = []
        self._drafted_at = 0.0

    def draft(self, batch: Sequence[Work], max_rows: int, pool: PagePool) -> None:
        """Hangs the guesses that are worth checking off each decoding sequence."""
        self._budget, self._turns = None, []
        decoding = [work for work in batch if work.decoding]
        if willing := [work for work in decoding if work.speculates]:
            rows, context = sum(work.count for work in batch), sum(work.end for work in decoding)
            self._draft(willing, Load(len(decoding), context, rows, max_rows - rows), pool)
        self._drafted_at = self.planner.meter.clock()

    def time_pass(self, batch: Sequence[Work], attention_seconds: float) -> None:
        """Learns what rows cost from the pass that has just followed `draft`."""
        meter = self.planner.meter
        if all(work.decoding for work in batch):  # prefill skips the output head, so its rows are cheaper
            rows = len(batch) + sum(len(work.nodes) for work in batch)
            keys = sum(work.end * (FETCH_ROWS + 1 + len(work.nodes)) for work in batch)
            meter.costs.record(rows, keys, meter.clock() - self._drafted_at, attention_seconds)

    def learn(self, batch: Sequence[Work], logits: _native.Output) -> None:
        """Sets the step's guesses and promises against what was emitted."""
        for work in batch:
            if work.walks:  # or else it emitted nothing, and what follows its rows is old text
                self._score_guesses(work)
        if self._budget is not None:
            drafted = [work for work in batch if work.tree is not None]
            self._show(drafted, logits)
            self._settle(self._budget, [work.sequence.tokens[work.end :] for work in drafted])
        self._budget, self._turns = None, []

    def release(self, sequence: DraftSubject) -> None:
        self._open_guesses.pop(sequence, None)
        self.planner.release(sequence)
        for member in self._drafters:
            self.planner.meter.release(member.account, sequence)
            try:
                member.drafter.release(sequence)
            except _FAULTS as error:
                member.drop(sequence, error)
            member.dropped_for.discard(sequence)

    def _draft(self, willing: list[Work], load: Load, pool: PagePool) -> None:
        planner, clock = self.planner, self.planner.meter.clock
        drafts = [
            Draft(work.sequence, self._max_nodes, work.sequence.tokens_left - 1, pool=pool)
            for work in willing
        ]
        budget = self._budget = planner.begin(drafts, load, self._max_nodes)
        floor = planner.floor(load)
        planner.meter.step += 1
        for member in self._drafters:
            member.account.allowance += ALLOWANCE * budget.plain_seconds
            turn = _Turn(member, Bill(member.account), budget.plan, budget.plan)
            allowed = [draft for draft in drafts if draft.subject not in member.dropped_for]
            state = self._guarded(turn, allowed, budget, floor) if allowed else State.FAILED
            self.steps[member.drafter.name, state.value] += 1
            if turn.served:
                turn.after = budget.plan
                self._turns.append(turn)

        if constrained := [draft for draft in drafts if draft.constrained]:
            deadline = clock() + max(_PRUNING_SHARE * budget.plain_seconds, _PRUNING_SECONDS)
            for draft in constrained:
                draft.prune(floor, lambda: clock() > deadline)
            budget.replan()
        for work, draft, nodes in zip(willing, drafts, planner.choose(budget), strict=True):
            work.tree, work.nodes = draft.tree, list(nodes)

    def _guarded(self, turn: _Turn, drafts: list[Draft], budget: StepBudget, floor: float) -> State:
        member = turn.member
        try:
            return self._take_offers(turn, drafts, budget, floor)
        except _FAULTS as error:
            budget.replan()
            if len(drafts) == 1:
                member.drop(drafts[0].subject, error)
                return State.FAILED
            for draft in drafts:  # find whose fault it was
                self._guarded(turn, [draft], budget, floor)
            if not any(draft.subject in member.dropped_for for draft in drafts):
                name = member.drafter.name
                _log.warning("Drafter '%s' failed on a batch, but on no one request: %r", name, error)
            return State.FAILED

    def _take_offers(self, turn: _Turn, drafts: list[Draft], budget: StepBudget, floor: float) -> State:
        """Takes a drafter's offers while they pay. Its allowance may make up what the first ones lack."""
        account, meter = turn.member.account, self.planner.meter
        result, left_unread = State.NO_INPUT, False
        for offer in turn.member.drafter.offers(drafts, floor):
            state, promised = budget.judge(offer, account)
            result = result if result is State.WORKING else state
            if state is not State.WORKING:
                if offer.reading:
                    left_unread = True
                    continue
                break
            start = meter.clock()
            offer.run()
            seconds = meter.clock() - start
            if offer.reading:
                self._note_reading(offer, Bill(account, seconds, promised=promised), budget)
                continue
            account.allowance = 0.0
            turn.served = turn.served or offer.drafts
            turn.bill.seconds += seconds
            turn.bill.size += account.size(offer.rows)
            turn.bill.promised += promised
            budget.spent += seconds
            budget.replan()
        if left_unread:
            account.reading_allowance += ALLOWANCE * budget.plain_seconds
        return result

    def _note_reading(self, offer: Offer, bill: Bill, budget: StepBudget) -> None:
        account = bill.account
        bill.size = account.size(offer.reading)
        self.planner.meter.charge(bill, budget.plain_seconds)
        account.reading_allowance = max(account.reading_allowance - bill.seconds, 0.0)
        if not (earnings := account.earnings[offer.drafts[0].subject]).promised:
            earnings.promised, earnings.before_reading = bill.promised, earnings.seconds

    def _score_guesses(self, work: Work) -> None:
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

    def _show(self, drafted: list[Work], logits: _native.Output) -> None:
        """Shows the drafters that worked the logits of the rows that were checked."""
        clock = self.planner.meter.clock
        for work in drafted:
            tree = work.tree
            assert tree is not None
            text, tokens = work.sequence.tokens, tree.tokens
            scored = [(text[work.end - 2], text[work.end - 1])]
            for node in work.nodes:
                parent = tree.parents[node]
                scored.append((text[work.end - 1] if parent == ROOT else tokens[parent], tokens[node]))
            for turn in self._turns:
                if work.sequence not in turn.member.dropped_for:
                    start = clock()
                    try:
                        turn.member.drafter.observe(work.sequence, scored, logits, work.root_row)
                    except _FAULTS as error:
                        turn.member.drop(work.sequence, error)
                    turn.bill.seconds += clock() - start

    def _settle(self, budget: StepBudget, emitted: list[list[int]]) -> None:
        """Credits each drafter with what its plan gained over that of the cheaper drafters alone."""
        meter = self.planner.meter
        paths = [draft.tree.path(tokens) for draft, tokens in zip(budget.drafts, emitted, strict=True)]

        def gain(plan: Plan) -> float:
            right = (len(path.intersection(nodes)) for path, nodes in zip(paths, plan.nodes, strict=True))
            return (
                sum(count * worth for count, worth in zip(right, budget.worths, strict=True)) - plan.seconds
            )

        for turn in self._turns:
            bill, realised = turn.bill, gain(turn.after) - gain(turn.before)
            meter.charge(bill, budget.plain_seconds)
            bill.account.trust.add(realised, bill.promised, meter.step)
            for draft in turn.served:
                bill.account.earnings[draft.subject].seconds += (realised - bill.seconds) / len(turn.served)
        plain_steps = 1 + (budget.spent + budget.plan.seconds) / budget.plain_seconds
        for draft, tokens in zip(budget.drafts, emitted, strict=True):
            self.planner.record(draft.subject, len(tokens), plain_steps)
