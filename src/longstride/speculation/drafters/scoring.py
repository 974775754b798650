"""Growing trees with a network's passes: what a draft model and a multi-token-prediction head share.

Each pass scores the likeliest unscored nodes of every tree, other drafters' included: it revises their odds
and adds its own favourites. Each pass is an offer.
"""

import math
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise, product

from longstride.graph import Program, Span
from longstride.speculation.draft import Draft
from longstride.speculation.drafters.protocol import Drafter, Offer
from longstride.speculation.tree import ROOT, DraftTree, Odds

SCRATCH = 32  # nodes that one sequence may have scored in a step

_CONTENDERS = 10
_MAX_SIBLINGS = 5
_PASS_NODES = 6  # a small model checks about this many rows for the price of one
_WORTH_SCORING = 0.12  # the least chance of a node that is scored
_TYPICAL_CHANCES = (0.6, 0.15)  # of the best guesses under a newly scored node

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
        self.network = self._program = program
        self._level_by_level = level_by_level  # its input at a node is its output at the node's parent
        self._odds = Odds(_priors())
        self._certain = Odds([1.0])

    def offers(self, drafts: Sequence[Draft], floor: float) -> Iterator[Offer]:
        growths = [_Growth(draft, scratch) for draft in drafts if (scratch := self._scratch(draft))]
        while offer := self._next_pass(growths, max(_WORTH_SCORING, floor)):
            yield offer

    @abstractmethod
    def _scratch(self, draft: Draft) -> Scratch | None:
        """Finds empty scratch slots for a sequence, or None if it cannot be scored in this step."""

    def _run(self, spans: list[Span]) -> bool:
        return self._program.run(spans)

    def _next_pass(self, growths: list[_Growth], min_chance: float) -> Offer | None:
        chosen, expected, rows = [], [], 0
        for growth in growths:
            tree = growth.draft.tree
            reach = [*tree.chances(), 1.0]  # the root's is at -1
            nodes = self._frontier(growth, reach, min_chance)
            more = growth.scratch.rows(len(nodes))
            if nodes and rows + more <= self._program.max_rows:
                rows += more
                chosen.append((growth, nodes))
                expected.append([reach[n] * chance for n in nodes for chance in expected_under(tree, n)])
        drafts = [growth.draft for growth, _ in chosen]
        return Offer(partial(self._score, chosen), drafts, rows, expected) if chosen else None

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

    def _score(self, chosen: list[tuple[_Growth, list[int]]]) -> None:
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
            return
        scored = [(growth, node) for growth, nodes in chosen for node in nodes]
        for row, (growth, node) in enumerate(scored):
            self._add_guesses(growth.draft, node, growth.depths[node], row)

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


def expected_under(tree: DraftTree, node: int) -> list[float]:
    """The likelihoods of the guesses that scoring a node should add. They share what others have left."""
    left = 1 - sum(tree.likelihoods[child] for child in tree.children.get(node, {}).values())
    return [left * chance for chance in _TYPICAL_CHANCES if left > 0]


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
