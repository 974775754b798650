"""A draft model's own cache. It shares prefixes as the target's does, and lags behind its sequences."""

from longstride.cache import PagePool, PageTable, pages_for
from longstride.graph import Program, Span
from longstride.speculation.draft import DraftSubject
from longstride.speculation.drafters.scoring import Scratch
from longstride.speculation.tree import ROOT


class DraftState(Scratch):
    """The draft model's view of one sequence: `cursor` of its tokens in order, then scratch nodes.

    Recurrent layers keep nothing of a node, so with those each pass takes the whole tree again, and the nodes
    that come true are read again as tokens.
    """

    def __init__(self, subject: DraftSubject, program: Program, pool: PagePool) -> None:
        super().__init__()
        self.subject = subject
        self.cursor = 0
        self._program = program
        self._pool = pool
        self._table = PageTable(subject.cache_salt)

    @property
    def gap(self) -> int:
        return len(self.subject.tokens) - self.cursor

    @property
    def restoring(self) -> bool:
        return self._table.restore is not None

    def sync(self) -> bool:
        """Keeps the scratch nodes that came true, and finds room for more. False if it cannot."""
        tokens, table = self.subject.tokens, self._table
        if table.state and not self.gap:  # a step may be drafted twice, and a state cannot go back
            self.close()
        if not table.pages:
            hit = self._pool.open(table, tokens, len(tokens) - 1, spare=pages_for(self.room))
            if hit is None:
                return False
            self.cursor = hit
        if restore := table.restore:
            if not restore.poll():
                return True
            if restore.count is None:
                return False
            self.cursor = restore.count
        if path := [] if table.state else self._true_path():
            span = Span((), self.cursor, (), table.ids, 0, window_pages=table.window.ids)
            self._program.keep_path(span, path)
        self.cursor = min(self.cursor + len(path), len(tokens) - 1)
        self.parents, self.tokens = [], []
        return self._pool.grow(table, len(tokens) + self.room) >= len(tokens) + self.room

    def reading(self, count: int) -> Span:
        """The span that feeds the next `count` tokens, for no logits."""
        self.cursor += count
        tokens = self._known(self.subject.tokens[self.cursor - count : self.cursor])
        return self._pool.span(self._table, tokens, self.cursor, (), 0)

    def rows(self, nodes: int) -> int:
        return self.gap + nodes + (len(self.tokens) if self._table.state else 0)

    def span(self, root: bool, nodes: int) -> Span:
        first = 0 if self._table.state else len(self.tokens) - nodes
        tokens = self._known(self.subject.tokens[self.cursor :]) + self.tokens[first:]
        self.cursor = len(self.subject.tokens)
        return self._pool.span(self._table, tokens, self.cursor, self.parents, root + nodes)

    def share(self) -> None:
        self._pool.share(self._table, self.subject.tokens, self.cursor)

    def close(self, *, keep: bool = True) -> None:
        """Gives up its pages. The next `sync` recovers whatever the prefix cache still has."""
        self._pool.close(self._table, self.subject.tokens, self.cursor if keep else 0)
        self.cursor, self.parents, self.tokens = 0, [], []

    def _known(self, tokens: list[int]) -> list[int]:
        """Puts token 0 for those past its vocabulary, as Gemma 3's slot token is for the 1B."""
        vocabulary = self._program.vocabulary
        return [token if token < vocabulary else 0 for token in tokens]

    def _true_path(self) -> list[int]:
        places = {node: place for place, node in enumerate(zip(self.parents, self.tokens, strict=True))}
        path: list[int] = []
        for token in self.subject.tokens[self.cursor : -1] if places else ():  # the last is fed, for logits
            if (place := places.get((path[-1] if path else ROOT, token))) is None:
                break
            path.append(place)
        return path
