"""Guesses that the text will go on as it did the last times that it ended this way."""

from collections.abc import Sequence
from itertools import pairwise, product

from longstride import _native
from longstride.drafters.draft import Draft, DraftSubject
from longstride.drafters.tree import Odds


class LookupDrafter:
    name = "lookup"

    def __init__(self) -> None:
        self._indexes: dict[DraftSubject, _native.SuffixIndex] = {}
        self._odds = Odds(_priors())

    def propose(self, drafts: Sequence[Draft], floor: float) -> None:
        for draft in drafts:
            subject = draft.subject
            index = self._indexes.get(subject)
            if index is None:
                index = self._indexes[subject] = _native.SuffixIndex()
            index.extend(subject.tokens[len(index) :])
            guesses = index.guess(
                subject.prompt_length, self._odds.values, draft.max_nodes, draft.max_depth, floor
            )
            nodes: list[int] = []
            for token, parent, feature in guesses:
                nodes.append(
                    draft.tree.add(
                        parent if parent < 0 else nodes[parent], token, self.name, self._odds, feature
                    )
                )

    def release(self, subject: DraftSubject) -> None:
        self._indexes.pop(subject, None)


def _priors() -> list[float]:
    """Starting odds, in the native index's order of features: longer and less contested matches do better."""
    lengths = [1, *_native.LENGTH_STEPS]
    edges = [0, *_native.SHARE_STEPS, 1]
    shares = [(low + high) / 2 for low, high in pairwise(edges)]
    counts = [1, *_native.COUNT_STEPS]
    return [
        share * (length + 0.3 * (count - 1)) / (length + 0.3 * (count - 1) + 2.5)
        for length, share, count, _ in product(lengths, shares, counts, range(_native.SOURCES))
    ]
