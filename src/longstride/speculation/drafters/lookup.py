"""Guesses that the text will go on as it did when it last ended this way, here or in an earlier request."""

from collections.abc import Sequence
from itertools import pairwise, product

from longstride import _native
from longstride.speculation.draft import Draft, DraftSubject
from longstride.speculation.drafters.history import History
from longstride.speculation.drafters.protocol import Drafter
from longstride.speculation.tree import Odds

_LEAD_IN = 16


class LookupDrafter(Drafter):
    name = "lookup"

    def __init__(self) -> None:
        self._indexes: dict[DraftSubject, _native.SuffixIndex] = {}
        self._history = History()
        self._odds = Odds(_priors())

    def propose(self, drafts: Sequence[Draft], floor: float) -> None:
        for draft in drafts:
            subject = draft.subject
            if (index := self._indexes.get(subject)) is None:
                index = self._indexes[subject] = _native.SuffixIndex()
                index.extend(subject.lead_in)  # in the prompt's place
            index.extend(subject.tokens[len(index) :])
            guesses = index.guess(
                subject.prompt_length,
                self._odds.values,
                draft.max_nodes,
                draft.max_depth,
                floor,
                self._history.indexes(subject.cache_salt),
            )
            nodes: list[int] = []
            for token, parent, feature in guesses:
                above = parent if parent < 0 else nodes[parent]
                nodes.append(draft.tree.add(above, token, self.name, self._odds, feature))

    def release(self, subject: DraftSubject) -> None:
        if self._indexes.pop(subject, None) is not None:
            # A cached prefix is in the history already, but matches need a little of it to lead in.
            start = max(0, (subject.cached_tokens or 0) - _LEAD_IN)
            self._history.add(subject.cache_salt, subject.tokens[start:])


def _priors() -> list[float]:
    """The starting odds, in the native index's order of features. Long, uncontested matches do best."""
    lengths = [1, *_native.LENGTH_STEPS]
    edges = [0, *_native.SHARE_STEPS, 1]
    shares = [(low + high) / 2 for low, high in pairwise(edges)]
    counts = [1, *_native.COUNT_STEPS]
    doubts = (2.5, 2.5, 4)  # by source: the prompt, the output, another request
    return [
        share * (length + 0.3 * (count - 1)) / (length + 0.3 * (count - 1) + doubt)
        for length, share, count, doubt in product(lengths, shares, counts, doubts)
    ]
