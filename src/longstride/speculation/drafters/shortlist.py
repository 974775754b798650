"""Which part of a large output head a drafter scores for one sequence, beyond the commonest tokens."""

from collections import Counter
from collections.abc import Collection

from longstride._native import PANEL

_MAX_PANELS = 512
# A language's commonest tokens lie together, so a region that the context keeps drawing on is scored whole.
_REGION = 4096
_MAX_REGIONS = 6
_MIN_SHARE = 0.01  # of the context, in distinct tokens: about where a region repays its reading


class Shortlist:
    """The panels of the output head to score. A whole panel costs what one of its tokens would."""

    def __init__(self, common: int, vocabulary: int, trained: Collection[int] = ()) -> None:
        self._trained = trained  # a head that was trained on some panels scores those, and no other region
        self._common = common
        self._vocabulary = vocabulary
        self._panels: dict[int, None] = {}  # of the context's rarer tokens, least recently seen first
        self._seen: set[int] = set()
        self._regions: Counter[int] = Counter()  # how many of those each has
        self._read = 0

    def after(self, tokens: list[int]) -> list[int]:
        """The panels for what follows `tokens`, which only grow from call to call."""
        for token in tokens[self._read :]:
            if token >= self._common and token // PANEL not in self._trained:
                self._panels.pop(token // PANEL, None)
                self._panels[token // PANEL] = None
                self._regions[token // _REGION] += token not in self._seen
                self._seen.add(token)
        self._read = len(tokens)
        listed = list(self._panels)[-_MAX_PANELS:]
        if self._trained:
            return [*self._trained, *listed]
        for region, count in self._regions.most_common(_MAX_REGIONS):
            if count >= max(3, _MIN_SHARE * min(len(tokens), 1000)):
                end = min((region + 1) * _REGION, self._vocabulary)
                listed += range(region * _REGION // PANEL, -(-end // PANEL))
        return listed
