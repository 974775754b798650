"""Chooses which guesses are worth a row. Timing decides what is checked here, and so never the answer."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from longstride.speculation.costs import FETCH_ROWS, StepCosts
from longstride.speculation.draft import Draft
from longstride.speculation.drafters.protocol import StepBudget

_MIN_FLOOR = 0.02
# Now and then a step takes a few more or fewer rows than seem best, or a cost once misjudged would stay so.
_PROBE_EVERY = 12
_PROBE_ROWS = 3
_PROBE_SHARE = 0.01  # of the time: the most that probes are expected to lose


@dataclass(frozen=True, slots=True)
class Load:
    """A step before any guesses are added."""

    decoding: int  # sequences, a row each
    decoding_context: int  # their lengths, summed
    rows: int  # prefill included
    spare_rows: int


@dataclass(slots=True)
class Plan:
    nodes: list[list[int]]  # for each draft, the nodes to check, likeliest first: parents precede children
    savings: dict[str, float] = field(default_factory=dict)  # the seconds that each drafter should save


class Planner:
    def __init__(self, costs: StepCosts) -> None:
        self.costs = costs
        self._since_probe = 0
        self._probe_rows = _PROBE_ROWS

    def plain_seconds(self, load: Load) -> float:
        """The time of the decoding sequences' step, with no guesses and no prefill."""
        attention = self.costs.per_key * load.decoding_context * (FETCH_ROWS + 1)
        return self.costs.of_rows(load.decoding) + attention

    def floor(self, load: Load) -> float:
        """A chance below which no guess is likely to repay its row."""
        row_seconds = (self.costs.of_rows(load.rows + 2) - self.costs.of_rows(load.rows)) / 2
        return max(_MIN_FLOOR, 0.5 * row_seconds * load.decoding / self.plain_seconds(load))

    def budget(self, load: Load) -> StepBudget:
        costs = self.costs
        fixed = self.plain_seconds(load) - costs.of_rows(load.rows)
        attention = costs.per_key * load.decoding_context / load.decoding

        def seconds(guesses: int) -> float:
            return fixed + costs.of_rows(load.rows + guesses) + attention * guesses

        prefilling = load.rows > load.decoding
        return StepBudget(self.floor(load), load.decoding, load.spare_rows, seconds, prefilling)

    def plan(self, drafts: Sequence[Draft], load: Load, max_nodes: int) -> Plan:
        """Ranks all sequences' nodes, and takes the count with the most expected tokens a second.

        Every count is tried, because cost rises in steps.
        """
        ranked: list[tuple[float, int, int]] = []
        for index, draft in enumerate(drafts):
            nodes = [(-chance, node, index) for node, chance in enumerate(draft.tree.chances())]
            ranked += sorted(nodes)[:max_nodes]
        ranked.sort()
        del ranked[load.spare_rows :]

        costs, plain = self.costs, self.plain_seconds(load)
        fixed = plain - costs.of_rows(load.rows)
        tokens = float(load.decoding)
        best_rate, best_count, best_seconds, worthwhile = tokens / plain, 0, plain, 0
        outcomes = [(tokens, plain)]  # by count
        for count, (minus_chance, _, index) in enumerate(ranked, 1):
            if -minus_chance < _MIN_FLOOR:
                break
            tokens -= minus_chance
            fixed += costs.per_key * len(drafts[index].subject.tokens)
            seconds = fixed + costs.of_rows(load.rows + count)
            outcomes.append((tokens, seconds))
            worthwhile += -minus_chance > 0.1
            if tokens / seconds > best_rate:
                best_rate, best_count, best_seconds = tokens / seconds, count, seconds

        plan = Plan([[] for _ in drafts])
        for minus_chance, node, index in ranked[:best_count]:
            drafter = drafts[index].tree.drafters[node]
            saved = -minus_chance * plain / load.decoding - (best_seconds - plain) / best_count
            plan.savings[drafter] = plan.savings.get(drafter, 0.0) + saved
        count = self._probe(outcomes[: max(best_count, worthwhile) + 1], best_count)
        for _, node, index in ranked[:count]:
            plan.nodes[index].append(node)
        return plan

    def _probe(self, outcomes: list[tuple[float, float]], best: int) -> int:
        """The best count or, when a probe is due, one above or below it by turns. Dear probes come rarely."""
        self._since_probe += 1
        if self._since_probe < _PROBE_EVERY:
            return best
        count = max(0, min(best + self._probe_rows, len(outcomes) - 1))
        (tokens, seconds), (best_tokens, best_seconds) = outcomes[count], outcomes[best]
        lost_steps = seconds / best_seconds - tokens / best_tokens
        if lost_steps > _PROBE_SHARE * self._since_probe:
            return best
        self._probe_rows = -self._probe_rows
        if count != best:
            self._since_probe = 0
        return count
