"""Guesses from what the model itself favoured, the last times that it scored the same tokens.

Every checked row teaches the table, rejected guesses included. One more entry holds what tends to follow a
token that has none, so the table is useful within a few steps, and the spare rows that it fills warm it.
"""

import math
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from heapq import heappop, heappush
from itertools import islice
from operator import itemgetter

from longstride import _native
from longstride.speculation.draft import Draft, DraftSubject
from longstride.speculation.drafters.protocol import Drafter
from longstride.speculation.tree import ROOT, Odds

_MAX_ENTRIES = 1 << 15  # about 35 MB
_MAX_NODES = 12  # grown from, or learned from, in a step
_READ = 8  # candidates from a row
_OFFERED = 5  # from an entry
# By the tokens in an entry's key: how many candidates it keeps, and about how many rows it averages.
_KEPT = (48, 16, 8)
_MEMORY = (200, 24, 8)

_SHARE_STEPS = (0.02, 0.04, 0.08, 0.15, 0.25, 0.4, 0.6, 0.85)
_SHARES = (0.01, 0.03, 0.06, 0.11, 0.2, 0.32, 0.5, 0.72, 0.93)
_TRUST = (0.3, 0.9, 0.3, 0.7, 0.5, 0.8)  # at first, by key length, and by whether it has seen several rows

_Key = tuple[str | None, *tuple[int, ...]]  # the salt, then the last tokens


class RecycleDrafter(Drafter):
    name = "recycle"

    def __init__(self, runtime: _native.Runtime) -> None:
        self._runtime = runtime
        # Rows seen, and each candidate's mean probability, likeliest first. Least recently taught first.
        self._table: OrderedDict[_Key, tuple[int, dict[int, float]]] = OrderedDict()
        self._odds = Odds(trust * share for trust in _TRUST for share in _SHARES)

    def propose(self, drafts: Sequence[Draft], floor: float) -> None:
        for draft in drafts:
            self._grow(draft, floor)

    def observe(
        self, subject: DraftSubject, scored: list[tuple[int, int]], logits: _native.Output, row: int
    ) -> None:
        salt = subject.cache_salt
        for index, (before, token) in enumerate(scored[:_MAX_NODES]):
            _, top = _native.logprobs(self._runtime, logits, row + index, 0, _READ)
            shares = [(candidate, math.exp(logprob)) for candidate, logprob in top]
            if (salt, token) not in self._table:
                self._blend((salt,), shares)
            self._blend((salt, token), shares)
            self._blend((salt, before, token), shares)

    def _blend(self, key: _Key, shares: list[tuple[int, float]]) -> None:
        seen, old = self._table.pop(key, (0, {}))
        seen = min(seen + 1, _MEMORY[len(key) - 1])
        blended = {token: share * (1 - 1 / seen) for token, share in old.items()}
        for token, share in shares:
            blended[token] = blended.get(token, 0.0) + share / seen
        ranked = sorted(blended.items(), key=itemgetter(1), reverse=True)
        self._table[key] = seen, dict(ranked[: _KEPT[len(key) - 1]])
        if len(self._table) > _MAX_ENTRIES:
            self._table.popitem(last=False)

    def _grow(self, draft: Draft, floor: float) -> None:
        """Adds guesses under the tree's likeliest nodes, other drafters' included."""
        tree, text, salt = draft.tree, draft.subject.tokens, draft.subject.cache_salt
        frontier = [(-1.0, ROOT, 0, text[-2], text[-1])]  # minus the chance, node, depth, its last two tokens
        for _ in range(min(draft.max_nodes, _MAX_NODES)):
            if not frontier or -frontier[0][0] < 4 * floor:
                return
            minus_chance, node, depth, before, last = heappop(frontier)
            if depth >= draft.max_depth:
                continue
            # What another drafter is sure of leaves little for the rest.
            if all(tree.likelihoods[child] < 0.7 for child in tree.children.get(node, {}).values()):
                for token, feature in self._candidates(salt, before, last, floor / -minus_chance):
                    tree.add(node, token, self.name, self._odds, feature)
            for token, child in tree.children.get(node, {}).items():
                heappush(frontier, (minus_chance * tree.likelihoods[child], child, depth + 1, last, token))

    def _candidates(
        self, salt: str | None, before: int, last: int, min_share: float
    ) -> Iterable[tuple[int, int]]:
        """Gathers tokens and features from the most specific entries, until one has seen several rows."""
        features: dict[int, int] = {}
        for key in ((salt, before, last), (salt, last), (salt,)):
            seen, shares = self._table.get(key, (0, {}))
            kind = 2 * (len(key) - 1) + (seen > 2)
            for token, share in islice(shares.items(), _OFFERED):
                if share >= min_share:
                    features.setdefault(token, kind * len(_SHARES) + bisect_right(_SHARE_STEPS, share))
            if seen > 2:
                break
        return features.items()
