"""A draft model's own KV cache. It shares prefixes as the target's does, and lags behind its sequences."""

from longstride.cache import PagePool, PageTable, pages_for
from longstride.drafters.draft import DraftSubject
from longstride.drafters.tree import ROOT
from longstride.graph import Program, Span


class Follower:
    """The draft model's view of one sequence: `cursor` of its tokens in order, then scratch nodes."""

    def __init__(self, subject: DraftSubject, program: Program, pool: PagePool) -> None:
        self.subject = subject
        self.cursor = 0
        self._program = program
        self._pool = pool
        self._table = PageTable(subject.cache_salt)
        self._parents: list[int] = []  # by place
        self._places: dict[tuple[int, int], int] = {}  # (parent's place, token) -> place

    @property
    def gap(self) -> int:
        return len(self.subject.tokens) - self.cursor

    def sync(self, scratch: int) -> bool:
        """Keeps the scratch nodes that came true, and finds room for `scratch` more. False if it cannot."""
        tokens, table = self.subject.tokens, self._table
        if not table.pages:
            hit = self._pool.open(table, tokens, len(tokens) - 1, spare=pages_for(scratch))
            if hit is None:
                return False
            self.cursor = hit
        path: list[int] = []
        for token in tokens[self.cursor : -1] if self._places else ():  # the last is fed, for its logits
            if (place := self._places.get((path[-1] if path else ROOT, token))) is None:
                break
            path.append(place)
        self._program.store.keep_path(table.ids, self.cursor, path)
        self.cursor = min(self.cursor + len(path), len(tokens) - 1)  # a step may be drafted twice
        self._parents, self._places = [], {}
        return self._pool.grow(table, len(tokens) + scratch) >= len(tokens) + scratch

    def reading(self, count: int) -> Span:
        """The span that feeds the next `count` tokens, for no logits."""
        self.cursor += count
        return self.subject.tokens[self.cursor - count : self.cursor], self.cursor, (), self._table.ids, 0

    def add_node(self, parent: int, token: int) -> int:
        """Returns its place. Its parent is a place too, or the root."""
        place = self._places[parent, token] = len(self._parents)
        self._parents.append(parent)
        return place

    def scoring(self, nodes: list[int]) -> Span:
        """The span that scores the root, if it has not been, and the tokens of the nodes just added."""
        unread = self.subject.tokens[self.cursor :]
        self.cursor += len(unread)
        return unread + nodes, self.cursor, self._parents, self._table.ids, bool(unread) + len(nodes)

    def share(self) -> None:
        self._pool.share(self._table, self.subject.tokens, self.cursor)

    def close(self, *, keep: bool = True) -> None:
        """Gives up its pages. The next `sync` recovers whatever the prefix cache still has."""
        if keep:
            self.share()
        self._pool.shrink(self._table, 0)
        self.cursor, self._parents, self._places = 0, [], {}
