"""What the engine asks of a drafter. Drafters only guess: nothing that they do can change an answer."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from longstride import _native
from longstride.graph import Program
from longstride.speculation.draft import Draft, DraftSubject


@dataclass(slots=True)
class Offer:
    """Work that a drafter could do in this step. It is stated in rows and chances, and never in time."""

    run: Callable[[], None]
    drafts: Sequence[Draft]  # that it serves
    rows: int  # of the drafter's network. A drafter that has none counts a row for each draft
    # For each draft, the chances of the guesses that it expects to add. None if it cannot tell beforehand.
    expected: Sequence[Sequence[float]] | None = None
    # If not 0, `run` reads this many rows of one sequence's text, so as to guess in later steps. Then `rows`
    # is all that is left to read, and `expected` is what it would have added now, had it read that.
    reading: int = 0


class Drafter:
    """A source of guesses. It is called on the engine's thread only.

    One that raises is dropped for that request, which is found by repeating the call for each draft alone.
    Any offer may be declined, so a drafter must be able to catch up from a subject's tokens. Nothing that it
    learns under one cache salt may serve another.
    """

    name: str
    network: Program | None = None  # if it runs one, the meter times that at load

    def offers(self, drafts: Sequence[Draft], floor: float) -> Iterator[Offer]:
        """Yields readings first, then guessing, which ends at the first offer that is declined.

        An offer that is taken has run before the next is asked for. By default there is one, to `propose`.
        """
        if served := [draft for draft in drafts if self.serves(draft)]:
            yield Offer(partial(self.propose, served, floor), served, len(served))

    def serves(self, draft: Draft) -> bool:
        """Whether it has anything to guess from."""
        return True

    def propose(self, drafts: Sequence[Draft], floor: float) -> None:
        """Adds guesses, of tokens in the vocabulary, to each tree. Earlier drafters' are there already.

        Guesses with less chance than `floor` are seldom checked.
        """
        raise NotImplementedError

    def observe(
        self, subject: DraftSubject, scored: list[tuple[int, int]], logits: _native.Output, row: int
    ) -> None:
        """Learns from the model's logits. From `row` on they follow each (token before, token) scored."""

    def release(self, subject: DraftSubject) -> None:
        """Forgets a sequence that has ended. It may be one that this drafter never saw."""
