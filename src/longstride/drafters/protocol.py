"""What the engine asks of a drafter. Drafters only guess: nothing that they do can change an answer."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from longstride.drafters.tree import DraftTree


class DraftSubject(Protocol):
    """A sequence, as drafters see it. It is hashable, and read-only to them."""

    @property
    def tokens(self) -> list[int]:
        """The prompt and the output so far. It only grows."""

    @property
    def prompt_length(self) -> int: ...


@dataclass(slots=True)
class Draft:
    """One sequence's guesses for one step."""

    subject: DraftSubject
    max_nodes: int  # for each drafter
    max_depth: int  # deeper guesses would pass the request's token limit
    tree: DraftTree = field(default_factory=DraftTree)


class Drafter(Protocol):
    """Called on the engine's thread only. One that raises is dropped for the request that it raised on."""

    name: str

    def propose(self, drafts: Sequence[Draft], floor: float) -> None:
        """Adds guesses, of tokens in the vocabulary, to each tree. Those below `floor` are seldom checked.

        It may be skipped for any number of steps, so it catches up from each subject's tokens.
        """

    def release(self, subject: DraftSubject) -> None:
        """The sequence has ended. It may be one that this drafter never saw."""
