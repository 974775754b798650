"""Guesses from a multi-token-prediction head, which works in the model's own cache.

The model's pass leaves there all that the head reads, for whichever tokens were accepted and whoever guessed
them. So the head has no cursor, and nothing to roll back.
"""

from longstride._native import PANEL
from longstride.cache import PageTable
from longstride.graph import Program, Span
from longstride.speculation.draft import Draft, DraftSubject
from longstride.speculation.drafters.scoring import SCRATCH, ScoringDrafter, Scratch
from longstride.speculation.drafters.shortlist import Shortlist


class _InModelCache(Scratch):
    def __init__(self, text: list[int], table: PageTable, room: int, shortlist: list[int]) -> None:
        super().__init__()
        self.room = min(self.room, room)
        self._text = text
        self._table = table
        self._shortlist = shortlist

    def rows(self, nodes: int) -> int:
        return nodes

    def span(self, root: bool, nodes: int) -> Span:
        tokens = self._text[-1:] if root else self.tokens[-nodes:]
        span = Span(tokens, len(self._text), self.parents, self._table.ids, len(tokens))
        return span._replace(
            shortlist=self._shortlist, window_pages=self._table.window.ids, grids=self._table.grids
        )


class MtpDrafter(ScoringDrafter):
    name = "mtp"

    def __init__(self, program: Program) -> None:
        super().__init__(program, level_by_level=True)
        self._shortlists: dict[DraftSubject, Shortlist] = {}
        self._trained_panels = {token // PANEL for token in program.listed_tokens}

    def release(self, subject: DraftSubject) -> None:
        self._shortlists.pop(subject, None)

    def _scratch(self, draft: Draft) -> Scratch | None:
        subject = draft.subject
        assert draft.pool is not None
        length = len(subject.tokens)
        room = draft.pool.grow(subject.table, length + SCRATCH) - length
        return _InModelCache(subject.tokens, subject.table, room, self._shortlist(draft))

    def _shortlist(self, draft: Draft) -> list[int]:
        """The panels to score. They cover other drafters' guesses, or the head would rule those out."""
        subject, common = draft.subject, self._program.common_tokens
        if common is None and not self._trained_panels:
            return []
        if subject not in self._shortlists:
            self._shortlists[subject] = Shortlist(common or 0, self._program.vocabulary, self._trained_panels)
        guessed = [token // PANEL for token in draft.tree.tokens]
        return self._shortlists[subject].after(subject.tokens) + guessed
