"""Guesses that the answer will be what the caller predicted, and finds its place again after an edit."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence

from longstride.speculation.draft import Draft, DraftSubject
from longstride.speculation.drafters.protocol import Drafter
from longstride.speculation.tree import ROOT, Odds

# A guess's feature is how many tokens before it have agreed with the prediction.
_RUN_STEPS = (1, 2, 3, 4, 6, 10, 20, 50)
_PRIORS = (0.3, 0.4, 0.55, 0.7, 0.8, 0.87, 0.92, 0.96, 0.98)
_ANCHORS = (4, 2, 1)  # lengths of the answer's ending by which to find the place again
_TRUSTED_RUN = 4
_NEARBY = 32  # a single token is so weak an anchor that it counts only this far on


class Alignment:
    """Follows an answer through a prediction. It depends on the two texts alone."""

    def __init__(self, prediction: Sequence[int]) -> None:
        self.place = 0  # of the token that is expected next
        self.run = 0  # tokens before it that agree with the answer
        self._prediction = prediction
        self._answer: list[int] = []
        self._trusted = 0  # the place that the last long run reached
        self._matches: dict[int, int] = {}  # from the answer's places, so that none counts twice
        self._ends: dict[tuple[int, ...], list[int]] = {}
        for length in _ANCHORS:
            for end in range(length, len(prediction) + 1):
                self._ends.setdefault(tuple(prediction[end - length : end]), []).append(end)

    @property
    def accepted(self) -> int:
        """How many of the prediction's tokens have appeared in their place."""
        return len(set(self._matches.values()))

    def follow(self, answer: Sequence[int]) -> None:
        """Moves on through the prediction, given the whole answer so far."""
        for token in answer[len(self._answer) :]:
            self._answer.append(token)
            if self.place < len(self._prediction) and self._prediction[self.place] == token:
                self.place, self.run = self.place + 1, self.run + 1
            else:
                self._realign()
            from_the_start = self.run == self.place == len(self._answer)
            if self.run >= 2 or from_the_start:
                for back in range(1, min(self.run, _ANCHORS[0]) + 1):
                    self._matches[len(self._answer) - back] = self.place - back
            if self.run >= _TRUSTED_RUN or from_the_start:
                self._trusted = self.place

    def _realign(self) -> None:
        """Goes to the next occurrence of the answer's ending. With none, this is an insertion: wait."""
        for length in _ANCHORS:
            ends = self._ends.get(tuple(self._answer[-length:]), []) if len(self._answer) >= length else []
            at = bisect_left(ends, self._trusted + 1)
            if at < len(ends) and (length > 1 or ends[at] <= self._trusted + _NEARBY):
                self.place, self.run = ends[at], length
                return
            if ends and length >= _TRUSTED_RUN:  # text that was moved, or that we had skipped
                self.place, self.run = ends[-1], length
                return
        self.place, self.run = self._trusted, 0


def count_accepted(prediction: Sequence[int], answer: Sequence[int]) -> int:
    """How much of a prediction came true, whether or not it was drafted."""
    if not prediction:
        return 0
    alignment = Alignment(prediction)
    alignment.follow(answer)
    return alignment.accepted


class PredictionDrafter(Drafter):
    name = "prediction"

    def __init__(self) -> None:
        self._odds = Odds(_PRIORS)
        self._alignments: dict[DraftSubject, Alignment] = {}

    def serves(self, draft: Draft) -> bool:
        return bool(draft.subject.prediction)

    def propose(self, drafts: Sequence[Draft], floor: float) -> None:
        for draft in drafts:
            subject = draft.subject
            if (alignment := self._alignments.get(subject)) is None:
                alignment = self._alignments[subject] = Alignment(subject.prediction)
            alignment.follow(subject.tokens[subject.prompt_length :])
            node, end = ROOT, alignment.place + min(draft.max_nodes, draft.max_depth)
            for run, token in enumerate(subject.prediction[alignment.place : end], alignment.run):
                node = draft.tree.add(node, token, self.name, self._odds, bisect_right(_RUN_STEPS, run))

    def release(self, subject: DraftSubject) -> None:
        self._alignments.pop(subject, None)
