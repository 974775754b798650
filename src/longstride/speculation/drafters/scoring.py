"""Growing trees with a network's passes: what a draft model and a multi-token-prediction head share.

Each pass scores the likeliest unscored nodes of every tree, other drafters' included: it revises their odds
and adds its own favourites. Passes go on while one more would raise the step's rate.
"""

import math
import time
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise, product

from longstride.graph import Program, Span
from longstride.speculation.draft import Draft
from longstride.speculation.drafters.protocol import Drafter, StepBudget
from longstride.speculation.tree import ROOT, Odds

SCRATCH = 32  # nodes that one sequence may have scored in a step

_CONTENDERS = 10
_MAX_SIBLINGS = 5
_PASS_NODES = 6  # a small model checks about this many rows for the price of one
_WORTH_SCORING = 0.12  # the least chance of a node that is scored
_TYPICAL_YIELD = 0.8  # the chance, in all, of the guesses under a newly scored node
_RATE = 0.1  # of the running mean

# A guess's feature: the draft model's confidence in it, and what another drafter made of it.
_CONFIDENCE_STEPS = (0.01, 0.03, 0.06, 0.1, 0.15, 0.22, 0.3, 0.4, 0.5, 0.62, 0.75, 0.87, 0.95, 0.99)
_OTHERS_STEPS = (0.001, 0.25, 0.6, 0.85)
_OTHERS_BOOST = (1, 1.3, 2.5, 6, 30)  # on the odds ratio, to start with


class Scratch(ABC):
    """The slots after one sequence's tokens, where a step's scored nodes go. A node's slot is its place."""

    def __init__(self) -> None:
        self.room = SCRATCH
        self.parents: list[int] = []  # by place: a place too, or the root
        self.tokens: list[int] = []

    @abstractmethod
    def rows(self, nodes: int) -> int:
        """The most rows that it needs in a pass that scores this many more nodes."""

    @abstractmethod
    def span(self, root: bool, nodes: int) -> Span:
        """The span that scores the root, if asked, and the last `nodes` places."""


@dataclass
class _Growth:
    """A tree that is being grown in this step."""

    draft: Draft
    scratch: Scratch
    places: dict[int, int] = field(default_factory=dict)  # of the nodes scored so far
    depths: dict[int, int] = field(default_factory=lambda: {ROOT: 0})


class ScoringDrafter(Drafter, ABC):
    def __init__(self, program: Program, *, level_by_level: bool) -> None:
        self._program = program
        self._level_by_level = level_by_level  # its input at a node is its output at the node's parent
        self._odds = Odds(_priors())
        self._certain = Odds([1.0])
        self._pass_seconds = min(self._time_pass(1) for _ in range(3))
        rows = min(32, program.max_rows)
        self._row_seconds = self._time_pass(rows) / rows  # in a pass of many

    def propose(self, drafts: Sequence[Draft], budget: StepBudget) -> None:
        start = time.perf_counter()
        growths = [_Growth(draft, scratch) for draft in drafts if (scratch := self._scratch(draft))]
        while True:
            chosen = self._choose(growths, drafts, budget, time.perf_counter() - start)
            began = time.perf_counter()
            if not chosen or not self._score(chosen):
                return
            seconds = min(time.perf_counter() - began, 2 * self._pass_seconds)
            self._pass_seconds += (seconds - self._pass_seconds) * _RATE

    @abstractmethod
    def _scratch(self, draft: Draft) -> Scratch | None:
        """Finds empty scratch slots for a sequence, or None if it cannot be scored in this step."""

    def _run(self, spans: list[Span]) -> bool:
        return self._program.run(spans)

    def _seconds(self, rows: int) -> float:
        """The expected time of a pass. A few rows are free, but not those of many sequences."""
        return max(self._pass_seconds, rows * self._row_seconds)

    def _choose(
        self, growths: list[_Growth], drafts: Sequence[Draft], budget: StepBudget, spent: float
    ) -> list[tuple[_Growth, list[int]]]:
        """Chooses the nodes for the next pass: none if it would not pay."""
        chances = {id(draft): draft.tree.chances() for draft in drafts}
        chosen, hoped, rows = [], [], 0
        for growth in growths:
            tree, reach = growth.draft.tree, [*chances[id(growth.draft)], 1.0]  # the root's is at -1
            nodes = self._frontier(growth, reach, max(_WORTH_SCORING, budget.floor))
            more = growth.scratch.rows(len(nodes))
            if not nodes or rows + more > self._program.max_rows:
                continue
            rows += more
            chosen.append((growth, nodes))
            for node in nodes:
                known = sum(tree.likelihoods[child] for child in tree.children.get(node, {}).values())
                hoped.append(reach[node] * max(0.0, _TYPICAL_YIELD - known))
        held = [chance for values in chances.values() for chance in values]
        rate = budget.best_rate(held + hoped, spent + self._seconds(rows))
        return chosen if rate > budget.best_rate(held, spent) else []

    def _frontier(self, growth: _Growth, reach: list[float], min_chance: float) -> list[int]:
        """The likeliest nodes that have not been scored, parents first."""
        draft, nodes = growth.draft, [] if growth.places else [ROOT]
        likely = [n for n in range(len(reach) - 1) if reach[n] >= min_chance and n not in growth.places]
        for node in sorted(likely, key=lambda node: -reach[node]):
            if len(nodes) >= min(_PASS_NODES, growth.scratch.room - len(growth.scratch.tokens)):
                break
            parent = draft.tree.parents[node]
            ready = parent in growth.places or (parent in nodes and not self._level_by_level)
            if ready and not (draft.constrained and draft.constraint_at(node) is None):
                growth.depths[node] = growth.depths[parent] + 1
                if (
                    growth.depths[node] < min(draft.max_depth, draft.max_nodes)
                    and draft.tree.tokens[node] < self._program.vocabulary
                ):
                    nodes.append(node)
        return nodes

    def _score(self, chosen: list[tuple[_Growth, list[int]]]) -> bool:
        spans = []
        for growth, nodes in chosen:
            tree, places, scratch = growth.draft.tree, growth.places, growth.scratch
            for node in nodes:
                places[node] = ROOT if node == ROOT else len(scratch.tokens)
                if node != ROOT:
                    scratch.parents.append(places[tree.parents[node]])
                    scratch.tokens.append(tree.tokens[node])
            spans.append(scratch.span(ROOT in nodes, len(nodes) - (ROOT in nodes)))
        if not self._run(spans):
            return False
        scored = [(growth, node) for growth, nodes in chosen for node in nodes]
        for row, (growth, node) in enumerate(scored):
            self._add_guesses(growth.draft, node, growth.depths[node], row)
        return True

    def _add_guesses(self, draft: Draft, node: int, depth: int, row: int) -> None:
        subject, tree = draft.subject, draft.tree
        constraint = draft.constraint_at(node) if draft.constrained else None
        if constraint and (forced := draft.forced_at(node)):
            tree.add(node, forced[0], self.name, self._certain, 0)
            return
        position = len(subject.tokens) + depth
        scores = subject.sampler.contenders(self._program.logits, row, position, _CONTENDERS)
        confidences = _softmax(
            [(token, score) for token, score in scores if not constraint or constraint.allows(token)]
        )
        if not confidences:  # as when a shortlist has no legal token: others' guesses stand as they are
            return
        for token, child in tree.children.get(node, {}).items():
            if not constraint or draft.constraint_at(child):
                feature = _feature(confidences.get(token, 0.0), tree.likelihoods[child])
                tree.revise(child, self.name, self._odds, feature)
        for token, confidence in list(confidences.items())[:_MAX_SIBLINGS]:
            if confidence >= _CONFIDENCE_STEPS[1] and token not in tree.children.get(node, {}):
                tree.add(node, token, self.name, self._odds, _feature(confidence, 0.0))

    def _time_pass(self, rows: int) -> float:
        self._program.run([Span([0] * rows, rows, (), (0,), 1, window_pages=(0,))])
        return sum(self._program.seconds)


def _softmax(scores: list[tuple[int, float]]) -> dict[int, float]:
    """Turns scores into probabilities, likeliest first."""
    ranked = sorted(scores, key=lambda entry: -entry[1])
    weights = [math.exp(score - ranked[0][1]) for _, score in ranked]
    total = sum(weights)
    return {token: weight / total for (token, _), weight in zip(ranked, weights, strict=True)}


def _feature(confidence: float, others: float) -> int:
    level = bisect_right(_CONFIDENCE_STEPS, confidence)
    return level * len(_OTHERS_BOOST) + bisect_right(_OTHERS_STEPS, others)


def _priors() -> list[float]:
    edges = (0, *_CONFIDENCE_STEPS, 1)
    confidences = [0.97 * (low + high) / 2 for low, high in pairwise(edges)]
    return [p * boost / (p * boost + 1 - p) for p, boost in product(confidences, _OTHERS_BOOST)]
