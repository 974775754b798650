"""Decides which offers are taken and which guesses get a row. Timing decides here, and so never the answer.

There is one rule: do what raises the expected rate of tokens. A token is worth the time that its sequence
takes for one, so work raises the rate exactly if its expected tokens are worth more than its seconds. The
rates of several sequences count by their ratios, so one that is racing ahead does not slow the others.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import accumulate
from operator import sub

from longstride.speculation.costs import FETCH_ROWS, MAX_ROWS
from longstride.speculation.draft import Draft, DraftSubject
from longstride.speculation.drafters.protocol import Offer
from longstride.speculation.meter import ALLOWANCE, Account, Meter

_MIN_CHANCE = 0.02
_PACE_FADING = 0.7  # for each step: how far a sequence's earlier steps count towards the worth of its token
_HORIZON = 3  # an answer is expected to go on for this many times its length so far
# Now and then a step takes a few more or fewer rows than seem best, or a cost once misjudged would stay so.
_PROBE_EVERY = 12
_PROBE_ROWS = 3

# Minus its worth, its node, its draft's index and its chance. A plain tuple is the quickest to make and sort.
Guess = tuple[float, int, int, float]


class State(StrEnum):
    """What a drafter did in a step: it worked, or this is why it did not."""

    WORKING = "working"
    PREFILL = "prefill"  # it has a text to read, and a request is waiting for its first token
    NO_INPUT = "no_input"  # it has nothing to guess from, or no room in its context or its cache
    UNREAD = "unread"  # reading the text would take longer than it is expected to save
    NO_ROWS = "no_rows"  # likelier guesses, or other sequences, have all the rows that are cheap
    TOO_SLOW = "too_slow"  # even what it promises would not repay its time
    INACCURATE = "inaccurate"  # its recent guesses have added too little to those of cheaper drafters
    FAILED = "failed"


@dataclass(frozen=True, slots=True)
class Load:
    """A step before any guesses are added."""

    decoding: int  # sequences, a row each
    decoding_context: int  # their lengths, summed
    rows: int  # prefill included
    spare_rows: int

    @property
    def prefilling(self) -> bool:
        return self.rows > self.decoding


@dataclass(slots=True)
class Plan:
    """The guesses to check, out of those that the trees hold so far."""

    nodes: list[list[int]]  # for each draft, likeliest first: parents precede children
    seconds: float = 0.0  # that their rows add to the pass
    ranked: list[Guess] = field(default_factory=list)  # every guess, best first


class Planner:
    def __init__(self, meter: Meter) -> None:
        self.meter = meter
        # For each sequence, over its recent steps: its tokens, and their time in plain steps.
        self._paces: dict[DraftSubject, tuple[float, float]] = {}
        self._since_probe = 0
        self._probe_rows = _PROBE_ROWS

    def plain_seconds(self, load: Load) -> float:
        """The time of the decoding sequences' step, with no guesses and no prefill."""
        costs = self.meter.costs
        return costs.of_rows(load.decoding) + costs.per_key * load.decoding_context * (FETCH_ROWS + 1)

    def floor(self, load: Load) -> float:
        """A chance below which no guess is likely to repay its row."""
        costs, rows = self.meter.costs, min(load.rows, MAX_ROWS - 2)
        row_seconds = (costs.of_rows(rows + 2) - costs.of_rows(rows)) / 2
        return max(_MIN_CHANCE, 0.5 * row_seconds * load.decoding / self.plain_seconds(load))

    def begin(self, drafts: Sequence[Draft], load: Load, max_nodes: int) -> "StepBudget":
        paces = [self._paces.get(draft.subject, (0.0, 0.0)) for draft in drafts]
        return StepBudget(self.meter, drafts, load, max_nodes, self.plain_seconds(load), paces)

    def choose(self, budget: "StepBudget") -> list[list[int]]:
        """The nodes to check: the plan's or, when a probe is due, a few more or fewer by turns."""
        plan = budget.plan
        self._since_probe += 1
        if self._since_probe < _PROBE_EVERY:
            return plan.nodes
        gains, best = budget.gains([-entry[0] for entry in plan.ranked]), sum(map(len, plan.nodes))
        likely = sum(entry[3] > 0.1 for entry in plan.ranked)
        count = max(0, min(best + self._probe_rows, max(best, likely), len(gains) - 1))
        if gains[best] - gains[count] > ALLOWANCE * self._since_probe * budget.plain_seconds:
            return plan.nodes  # dear probes come rarely
        self._probe_rows = -self._probe_rows
        if count != best:
            self._since_probe = 0
        return budget.take(plan.ranked, count).nodes

    def record(self, subject: DraftSubject, tokens: int, plain_steps: float) -> None:
        """Notes that a sequence got these tokens in the time of so many plain steps."""
        earlier_tokens, earlier_steps = self._paces.get(subject, (0.0, 0.0))
        self._paces[subject] = (
            (earlier_tokens + tokens) * _PACE_FADING,
            (earlier_steps + plain_steps) * _PACE_FADING,
        )

    def release(self, subject: DraftSubject) -> None:
        self._paces.pop(subject, None)


class StepBudget:
    """What a token is worth in one step, and so which offers and rows pay."""

    def __init__(
        self,
        meter: Meter,
        drafts: Sequence[Draft],
        load: Load,
        max_nodes: int,
        plain_seconds: float,
        paces: list[tuple[float, float]],
    ) -> None:
        self.drafts = drafts
        self.plain_seconds = plain_seconds
        self.spent = 0.0  # seconds, on guessing
        self.plan = Plan([[] for _ in drafts])
        self._costs, self._load, self._max_nodes, self._paces = meter.costs, load, max_nodes, paces
        self._places = {id(draft): index for index, draft in enumerate(drafts)}
        self._attention = [meter.costs.per_key * len(draft.subject.tokens) for draft in drafts]  # for a row
        self._row_seconds = [0.0]  # by the count of guesses
        self.worths = self._worths([1.0] * len(drafts))  # in seconds, of a token of each draft

    def replan(self) -> None:
        """Ranks all the trees' nodes, and takes the count that gains most. Cost rises in steps: try all."""
        ranked: list[Guess] = []
        for index, draft in enumerate(self.drafts):
            worth, attention = self.worths[index], self._attention[index]
            ranked += sorted(
                (attention - chance * worth, node, index, chance)
                for node, chance in enumerate(draft.tree.chances())
                if chance >= _MIN_CHANCE
            )[: self._max_nodes]
        ranked.sort()
        gains = self.gains([-entry[0] for entry in ranked])
        count = gains.index(max(gains))
        self.plan = self.take(ranked, count)
        tokens = [1.0] * len(self.drafts)
        for _, _, index, chance in ranked[:count]:
            tokens[index] += chance
        self.worths = self._worths(tokens)

    def take(self, ranked: list[Guess], count: int) -> Plan:
        plan = Plan([[] for _ in self.drafts], self._row_seconds[count], ranked=ranked)
        for _, node, index, _ in ranked[:count]:
            plan.nodes[index].append(node)
            plan.seconds += self._attention[index]
        return plan

    def gains(self, worths: list[float]) -> list[float]:
        """The gain from checking none of these guesses, the first, the first two, and so on."""
        rows, known = self._load.rows, self._row_seconds
        for count in range(len(known), min(len(worths), self._load.spare_rows) + 1):
            known.append(self._costs.of_rows(rows + count) - self._costs.of_rows(rows))
        return list(map(sub, accumulate(worths, initial=0.0), known))

    def promise(self, offer: Offer) -> float:
        """What an offer would add to the plan's gain. One that cannot tell promises a token each."""
        places = [self._places[id(draft)] for draft in offer.drafts]
        if offer.expected is None:
            return sum(self.worths[index] for index in places)
        worths, attention = self.worths, self._attention
        held = sorted(
            (chance * worths[i] - attention[i] for _, _, i, chance in self.plan.ranked), reverse=True
        )
        more = [
            chance * worths[index] - attention[index]
            for index, chances in zip(places, offer.expected, strict=True)
            for chance in chances
        ]
        return max(self.gains(sorted(held + more, reverse=True))) - max(self.gains(held))

    def judge(self, offer: Offer, account: Account) -> tuple[State, float]:
        """Whether to take an offer, or why not; and the gain that it promises."""
        if offer.reading and self._load.prefilling:  # it can wait, and a first token cannot
            return State.PREFILL, 0.0
        promised, trust = self.promise(offer), max(account.trust.value, 0.0)
        if offer.reading:
            return self._judge_reading(offer, account, promised, trust)
        seconds = account.seconds(offer.rows)
        pays = promised * trust + account.allowance > seconds
        return State.WORKING if pays else _why_not(promised, seconds), promised

    def _judge_reading(
        self, offer: Offer, account: Account, promised: float, trust: float
    ) -> tuple[State, float]:
        """Notes the gain that the drafter misses in this step, and extends its record over the answer."""
        subject, seconds = offer.drafts[0].subject, account.seconds(offer.rows)
        guessing = account.seconds(len(self.drafts)) / len(self.drafts)  # its share of a pass that serves all
        # Right guesses leave fewer steps to gain on.
        missed = (promised * trust - guessing) / (1 + sum(map(sum, offer.expected or ())))
        earnings = account.earnings[subject]
        earnings.seconds += max(missed, 0.0)
        so_far = len(subject.tokens) - subject.prompt_length
        each = max(earnings.seconds / so_far - seconds / offer.rows, 0.0)  # every new token is read too
        saving = each * min(subject.tokens_left, _HORIZON * so_far)
        if saving * account.reading_trust.value + account.reading_allowance > seconds:
            return State.WORKING, saving
        return State.UNREAD if missed > 0 else _why_not(promised, guessing), saving

    def _worths(self, tokens: list[float]) -> list[float]:
        """A token is never worth more than a plain one takes, since doing without guesses is always open."""
        steps = 1 + (self.spent + self.plan.seconds) / self.plain_seconds
        share = self.plain_seconds / self._load.decoding
        return [
            share * min((earlier_steps + steps) / (earlier_tokens + now), 1.0)
            for (earlier_tokens, earlier_steps), now in zip(self._paces, tokens, strict=True)
        ]


def _why_not(promised: float, seconds: float) -> State:
    if promised > seconds:
        return State.INACCURATE
    return State.TOO_SLOW if promised > 0 else State.NO_ROWS
