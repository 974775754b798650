"""Guesses what a grammar dictates or suggests, after the last token and after every other drafter's guess."""

from collections.abc import Sequence
from heapq import heappop, heappush
from itertools import count

from longstride.speculation.draft import Draft
from longstride.speculation.drafters.protocol import Drafter
from longstride.speculation.tree import ROOT, Odds

# What usually closes a JSON value. The grammar says which are legal, and what they lead on to.
# Inside a string a comma is legal too, but closes nothing, so only the first kind that fits is taken.
_CLOSERS = (('",', '"},', '"}', '"],', '"]'), (",", "},", "}", "],", "]"))
# Features. A tail is forced text that the model may still join to what follows it.
_FORCED, _TAIL, _FIRST_CLOSER = 0, 1, 2
_SURE = 0.5  # closers are offered only where no other guess is this likely


class GrammarDrafter(Drafter):
    name = "grammar"

    def __init__(self) -> None:
        self._odds = Odds([1.0, 0.8, *[0.1] * sum(map(len, _CLOSERS))])
        self._closers: list[list[tuple[int, int]]] | None = None  # token and feature, by kind

    def serves(self, draft: Draft) -> bool:
        return draft.constrained

    def propose(self, drafts: Sequence[Draft], floor: float) -> None:
        for draft in drafts:
            self._grow(draft, floor)

    def _grow(self, draft: Draft, floor: float) -> None:
        """Adds guesses under the tree's likeliest nodes, its own included."""
        tree = draft.tree
        frontier = [(-1.0, ROOT, 0)]  # minus the chance, the node, its depth
        for _ in range(draft.max_nodes):
            if not frontier or -frontier[0][0] < floor:
                return
            minus_chance, node, depth = heappop(frontier)
            if depth >= draft.max_depth or (guesses := self._guesses(draft, node)) is None:
                continue
            for token, feature in guesses:
                tree.add(node, token, self.name, self._odds, feature)
            for child in tree.children.get(node, {}).values():
                heappush(frontier, (minus_chance * tree.likelihoods[child], child, depth + 1))

    def _guesses(self, draft: Draft, node: int) -> list[tuple[int, int]] | None:
        """The tokens to guess after a node, with their features. None where nothing can follow."""
        if forced := draft.forced_at(node):
            return [(forced[0], _FORCED)]
        constraint = draft.constraint_at(node)
        if constraint is None or constraint.must_end:
            return None
        matcher, tree = constraint.matcher, draft.tree
        if matcher is None or constraint.grammar is None:
            return []
        tokenizer = constraint.grammar.tokenizer
        if tail := matcher.compute_ff_bytes():
            return [(token, _TAIL) for token in tokenizer.tokenize_bytes(tail)[:1]]
        if matcher.is_accepting() or any(
            tree.likelihoods[child] > _SURE and draft.constraint_at(child)
            for child in tree.children.get(node, {}).values()
        ):
            return []
        if self._closers is None:
            features = count(_FIRST_CLOSER)
            kinds = [zip(map(tokenizer.tokenize_str, kind), features, strict=False) for kind in _CLOSERS]
            self._closers = [
                [(tokens[0], feature) for tokens, feature in kind if len(tokens) == 1] for kind in kinds
            ]
        for closers in self._closers:
            if legal := [guess for guess in closers if matcher.validate_tokens([guess[0]])]:
                return legal
        return []
