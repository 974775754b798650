"""What the engine asks of a drafter. Drafters only guess: nothing that they do can change an answer."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from longstride import _native
from longstride.speculation.draft import Draft, DraftSubject


@dataclass(frozen=True, slots=True)
class StepBudget:
    """What guesses are worth in this step, so that a drafter can weigh its own time against them."""

    floor: float  # guesses less likely than this are seldom checked
    sequences: int  # that are decoding: each emits a token, guesses or no guesses
    spare_rows: int
    seconds: Callable[[int], float]  # for the step, if it checks this many guesses
    prefilling: bool = False  # some request is waiting for its first token

    def best_rate(self, chances: Iterable[float], spent: float) -> float:
        """The tokens a second that guesses with these chances would bring, having taken `spent` to make."""
        tokens = float(self.sequences)
        best = tokens / (self.seconds(0) + spent)
        for count, chance in enumerate(sorted(chances, reverse=True)[: self.spare_rows], 1):
            if chance < self.floor:
                break
            tokens += chance
            best = max(best, tokens / (self.seconds(count) + spent))
        return best


class Drafter(Protocol):
    """A source of guesses. It is called on the engine's thread only.

    One that raises is dropped for that request, which is found by repeating the call for each draft alone.
    One that has spent its time budget is skipped for a while, so it must be able to catch up from a
    subject's tokens. Nothing that it learns under one cache salt may serve another.
    """

    name: str

    def prepare(self, drafts: Sequence[Draft], budget: StepBudget) -> None:
        """Does work that pays off over a whole answer, such as reading its prompt, before `propose`.

        This is not charged to the time budget, so the drafter must itself judge whether it is worth it.
        """
        return

    def propose(self, drafts: Sequence[Draft], budget: StepBudget) -> None:
        """Adds guesses, of tokens in the vocabulary, to each tree. Earlier drafters' are there already."""

    def observe(
        self, subject: DraftSubject, scored: list[tuple[int, int]], logits: _native.Output, row: int
    ) -> None:
        """Learns from the model's logits. From `row` on they follow each (token before, token) scored."""
        return

    def release(self, subject: DraftSubject) -> None:
        """Forgets a sequence that has ended. It may be one that this drafter never saw."""
        return
