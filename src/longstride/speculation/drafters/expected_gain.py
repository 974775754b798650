"""What a draft model would save over the rest of an answer, judged before it has read the prompt.

Requests tend to resemble recent ones, so both the saving and the answer's length are running means.
"""

from collections.abc import Sequence

from longstride.speculation.draft import Draft, DraftSubject
from longstride.speculation.drafters.protocol import StepBudget
from longstride.speculation.tree import ROOT

# The chance, in all, of the guesses at each depth that a draft model brings, for a pass each.
_TYPICAL_CHANCES = (0.8, 0.55, 0.35)
_STEP_MEMORY = 0.97
_LENGTH_RATE = 0.3


class ExpectedGain:
    def __init__(self) -> None:
        self._answer_tokens = 64.0
        self._saved_seconds = 0.0  # over recent steps, which brought `_tokens` without the draft model
        self._tokens = 0.0

    def watch(self, drafts: Sequence[Draft], budget: StepBudget, pass_seconds: float) -> None:
        """Compares the other drafters' trees with those that it would have made of them."""
        held: list[float] = []
        missing: list[list[float]] = [[] for _ in _TYPICAL_CHANCES]
        for draft in drafts:
            depths, by_depth = {ROOT: -1}, list(_TYPICAL_CHANCES)
            for node, chance in enumerate(draft.tree.chances()):
                depths[node] = depths[draft.tree.parents[node]] + 1
                if chance >= budget.floor:
                    held.append(chance)
                    if depths[node] < len(by_depth):
                        by_depth[depths[node]] -= chance
            for chances, chance in zip(missing, by_depth, strict=True):
                chances.append(chance)
        best = now = budget.best_rate(held, 0)
        tokens = budget.sequences + sum(held)
        for passes, chances in enumerate(missing, 1):
            held += chances
            best = max(best, budget.best_rate(held, passes * pass_seconds))
        self._saved_seconds = self._saved_seconds * _STEP_MEMORY + tokens * (1 / now - 1 / best)
        self._tokens = self._tokens * _STEP_MEMORY + tokens

    def saving(self, subject: DraftSubject, row_seconds: float) -> float:
        """The seconds that it should save on this answer, less those of reading each token to come.

        An answer that has outrun the usual length is likely to go on as long again.
        """
        so_far = len(subject.tokens) - subject.prompt_length
        to_come = min(subject.tokens_left, max(self._answer_tokens - so_far, so_far))
        return to_come * (self._saved_seconds / self._tokens - row_seconds)

    def finish(self, subject: DraftSubject) -> None:
        length = len(subject.tokens) - subject.prompt_length
        self._answer_tokens += (length - self._answer_tokens) * _LENGTH_RATE
