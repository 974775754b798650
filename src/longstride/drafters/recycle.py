"""Guesses from what the model itself favoured, the last times that it scored the same tokens.

Every checked row teaches the table, rejected guesses included, so spare rows also warm it.
"""

import math
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Sequence
from heapq import heappop, heappush, nlargest
from operator import itemgetter

from longstride import _native
from longstride.drafters.draft import Draft, DraftSubject
from longstride.drafters.protocol import Drafter, Market
from longstride.drafters.tree import ROOT, Odds

_KEPT = 6  # candidates in an entry
_MOST_ENTRIES = 1 << 15  # about 25 MB
_MEMORY = 8  # an entry is the mean of about this many rows
_MOST_NODES = 12
_SHARE_STEPS = (0.04, 0.08, 0.15, 0.25, 0.4, 0.6, 0.85)
_SHARES = (0.02, 0.06, 0.11, 0.2, 0.32, 0.5, 0.72, 0.93)
# How far an entry is trusted at first: by one token or by two, and from one row or from several.
_TRUST = (0.3, 0.6, 0.5, 0.8)

_Key = tuple[str | None, int | None, int]  # the salt, the token before (None for any), the token


class RecycleDrafter(Drafter):
    name = "recycle"

    def __init__(self, runtime: _native.Runtime) -> None:
        self._runtime = runtime
        self._table: OrderedDict[_Key, tuple[int, dict[int, float]]] = OrderedDict()  # rows seen, and shares
        self._odds = Odds(trust * share for trust in _TRUST for share in _SHARES)

    def propose(self, drafts: Sequence[Draft], market: Market) -> None:
        for draft in drafts:
            self._grow(draft, market.floor)

    def observe(
        self, subject: DraftSubject, scored: list[tuple[int, int]], logits: _native.Output, row: int
    ) -> None:
        for index, (before, token) in enumerate(scored[:_MOST_NODES]):
            _, top = _native.logprobs(self._runtime, logits, row + index, 0, _KEPT)
            shares = [(candidate, math.exp(logprob)) for candidate, logprob in top]
            self._blend((subject.cache_salt, before, token), shares)
            self._blend((subject.cache_salt, None, token), shares)

    def _blend(self, key: _Key, shares: list[tuple[int, float]]) -> None:
        seen, old = self._table.pop(key, (0, {}))
        seen = min(seen + 1, _MEMORY)
        blended = {token: share * (1 - 1 / seen) for token, share in old.items()}
        for token, share in shares:
            blended[token] = blended.get(token, 0.0) + share / seen
        self._table[key] = seen, dict(nlargest(_KEPT, blended.items(), key=itemgetter(1)))
        if len(self._table) > _MOST_ENTRIES:
            self._table.popitem(last=False)

    def _grow(self, draft: Draft, floor: float) -> None:
        """Visits the likeliest nodes first, other drafters' included."""
        tree, salt, text = draft.tree, draft.subject.cache_salt, draft.subject.tokens
        frontier = [(-1.0, ROOT, 0, text[-2], text[-1])]
        for _ in range(min(draft.max_nodes, _MOST_NODES)):
            if not frontier or -frontier[0][0] < 2 * floor:
                return
            minus_chance, node, depth, before, last = heappop(frontier)
            if depth >= draft.max_depth:
                continue
            exact = self._table.get((salt, before, last))
            seen, shares = exact or self._table.get((salt, None, last), (0, {}))
            kind = 2 * (exact is not None) + (seen > 2)
            # What another drafter is sure of leaves little for the rest.
            left = 1 - max((tree.likelihoods[n] for n in tree.children.get(node, {}).values()), default=0.0)
            for rank, (token, share) in enumerate(shares.items()):
                if left > 0.3 and (rank == 0 or -minus_chance * share >= floor):
                    feature = kind * len(_SHARES) + bisect_right(_SHARE_STEPS, share)
                    tree.add(node, token, self.name, self._odds, feature)
            for token, child in tree.children.get(node, {}).items():
                heappush(frontier, (minus_chance * tree.likelihoods[child], child, depth + 1, last, token))
