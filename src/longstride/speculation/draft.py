"""One sequence's guesses for one step, and what its grammar makes of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from longstride.cache import PagePool, PageTable
from longstride.errors import GenerationError
from longstride.sampling import Sampler
from longstride.sampling.grammar import Constraint
from longstride.speculation.tree import ROOT, DraftTree


class DraftSubject(Protocol):
    """A sequence, as drafters see it. It is hashable, and read-only to them."""

    @property
    def tokens(self) -> list[int]:
        """The prompt and the output so far. It only grows."""

    @property
    def prompt_length(self) -> int: ...

    @property
    def tokens_left(self) -> int: ...

    @property
    def cached_tokens(self) -> int | None:
        """How much of the prompt an earlier request had too."""

    @property
    def cache_salt(self) -> str | None: ...

    @property
    def table(self) -> PageTable:
        """The pages of all its tokens but the last. A drafter may grow it for a step, and write there."""

    @property
    def prediction(self) -> Sequence[int]:
        """What the caller expects the answer to be."""

    @property
    def lead_in(self) -> Sequence[int]:
        """The prompt reordered to end in the text that the answer continues. Empty if it ends so already."""

    @property
    def sampler(self) -> Sampler:
        """The sampler, whose noise a drafter can share."""

    @property
    def constraint(self) -> Constraint | None:
        """The live constraint. Use `Draft.constraint_at`, which works on copies."""


@dataclass(slots=True)
class Draft:
    """One sequence's guesses for one step."""

    subject: DraftSubject
    max_nodes: int  # for each drafter
    max_depth: int  # deeper guesses would pass the request's token limit
    tree: DraftTree = field(default_factory=DraftTree)
    pool: PagePool | None = None  # the model's, for a drafter that works in its cache
    _constraints: dict[int, Constraint | None] = field(default_factory=dict)
    _forced: dict[int, list[int]] = field(default_factory=dict)

    @property
    def constrained(self) -> bool:
        return self.subject.constraint is not None and self.subject.constraint.needs_mask

    def constraint_at(self, node: int) -> Constraint | None:
        """The subject's constraint as it would be after `node`. None if it rules the node out."""
        if node not in self._constraints:
            self._constraints[node] = self._follow(node)
        return self._constraints[node]

    def forced_at(self, node: int) -> list[int]:
        """The tokens that must follow `node`."""
        if node not in self._forced:
            forced = [] if node == ROOT else self.forced_at(self.tree.parents[node])
            if len(forced) > 1 and forced[0] == self.tree.tokens[node]:  # inside a forced run
                self._forced[node] = forced[1:]
            else:
                constraint = self.constraint_at(node)
                self._forced[node] = constraint.forced_tokens() if constraint else []
        return self._forced[node]

    def prune(self, floor: float, out_of_time: Callable[[], bool]) -> None:
        """Takes all chance from the guesses that the constraint rules out, or has no time to judge.

        Guesses that it decides either way say nothing about their drafter, so they are not learned from.
        """
        tree = self.tree
        chances = {ROOT: 1.0}
        for node, parent in enumerate(tree.parents):
            if chances[parent] * tree.likelihoods[node] < floor or (
                node not in self._constraints and node not in self._forced and out_of_time()
            ):
                tree.likelihoods[node] = 0.0
            elif not self._is_legal(node):
                tree.likelihoods[node], tree.evidence[node] = 0.0, []
            elif self.forced_at(parent):
                tree.likelihoods[node], tree.evidence[node] = 1.0, []
            chances[node] = chances[parent] * tree.likelihoods[node]

    def _is_legal(self, node: int) -> bool:
        if forced := self.forced_at(self.tree.parents[node]):
            return self.tree.tokens[node] == forced[0]
        return self.constraint_at(node) is not None

    def _follow(self, node: int) -> Constraint | None:
        if node == ROOT:
            return self.subject.constraint and self.subject.constraint.copy()
        parent, tokens = self.tree.parents[node], [self.tree.tokens[node]]
        forced = self.forced_at(parent)
        while parent not in self._constraints:  # back to where a forced run began
            parent, tokens = self.tree.parents[parent], [self.tree.tokens[parent], *tokens]
        before = self._constraints[parent]
        if before is None or not (tokens[-1] == forced[0] if forced else before.allows(tokens[-1])):
            return None
        constraint = before.copy()
        try:
            for token in tokens:
                constraint.accept(token)
        except GenerationError:
            return None
        return constraint
