"""A user's own drafter: any callable in the shape of llama-cpp-python's LlamaDraftModel."""

from array import array
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from longstride.speculation.draft import Draft, DraftSubject
from longstride.speculation.drafters.protocol import Drafter
from longstride.speculation.tree import ROOT, Odds

DraftFunction: TypeAlias = Callable[[NDArray[np.intc]], ArrayLike]

# A guess's only feature is its depth. The deeper ones, which are rarely reached, share their odds.
_PRIORS = (0.6, 0.75, 0.8, 0.85)


class CallableDrafter(Drafter):
    def __init__(self, function: DraftFunction, vocabulary: int, name: str) -> None:
        self.name = name
        self._function = function
        self._vocabulary = vocabulary
        self._odds = Odds(_PRIORS)
        self._histories: dict[DraftSubject, array[int]] = {}

    def propose(self, drafts: Sequence[Draft], floor: float) -> None:
        for draft in drafts:
            node = ROOT
            for depth, token in enumerate(self._call(draft.subject, min(draft.max_nodes, draft.max_depth))):
                node = draft.tree.add(node, token, self.name, self._odds, min(depth, len(_PRIORS) - 1))

    def release(self, subject: DraftSubject) -> None:
        self._histories.pop(subject, None)

    def _call(self, subject: DraftSubject, limit: int) -> list[int]:
        history = self._histories.setdefault(subject, array("i"))
        history.extend(subject.tokens[len(history) :])
        guesses = np.asarray(self._function(np.array(history, np.intc)))
        if guesses.ndim != 1 or (guesses.size and guesses.dtype.kind not in "iu"):
            raise TypeError(
                f"it returned {guesses.dtype} of shape {guesses.shape}, not a 1-D array of token ids"
            )
        tokens: list[int] = guesses[:limit].tolist()
        for token in tokens:
            if not 0 <= token < self._vocabulary:
                raise ValueError(
                    f"it returned token id {token}, outside the vocabulary of {self._vocabulary}"
                )
        return tokens
