"""What the engine asks of a drafter. Drafters only guess: nothing that they do can change an answer."""

from collections.abc import Sequence
from typing import Protocol

from longstride.drafters.draft import Draft, DraftSubject


class Drafter(Protocol):
    """Called on the engine's thread only. One that raises is dropped for the request that it raised on."""

    name: str

    def propose(self, drafts: Sequence[Draft], floor: float) -> None:
        """Adds guesses, of tokens in the vocabulary, to each tree. Those below `floor` are seldom checked.

        It may be skipped for any number of steps, so it catches up from each subject's tokens.
        """

    def release(self, subject: DraftSubject) -> None:
        """The sequence has ended. It may be one that this drafter never saw."""
