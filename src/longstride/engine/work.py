"""One sequence's part of one step: the rows that it feeds, and the walk over their logits."""

import numpy as np
from numpy.typing import NDArray

from longstride.cache import PagePool
from longstride.engine.sequence import Sequence
from longstride.graph import Span
from longstride.speculation.tree import ROOT, DraftTree


class Work:
    def __init__(self, sequence: Sequence, count: int) -> None:
        self.sequence = sequence
        self.count = count  # of the sequence's own tokens
        self.end = sequence.cursor + count
        self.walks = self.end == len(sequence.tokens)  # the rows reach its last token, so it emits
        self.decoding = self.walks and sequence.walked
        self.speculates = sequence.request.params.speculate and sequence.tokens_left > 1
        self.wanted = max(0, self.end - sequence.first_wanted_row)  # of those, the last that need logits
        self.tree: DraftTree | None = None
        self.nodes: list[int] = []  # the tree's nodes that get a row; a node's index here is its place
        self.path: list[int] = []  # the places of the accepted nodes
        self._children: dict[tuple[int, int], int] = {}  # (parent's place, token) -> place
        self.root_row = 0  # of the pass's logits: those of the sequence's last token

    def span(self, pool: PagePool, picture_rows: NDArray[np.float32]) -> Span:
        """Returns its part of the pass. The vectors of any pictures in it go to `picture_rows`."""
        sequence = self.sequence
        tokens, parents = sequence.tokens[sequence.cursor : self.end], []
        if sequence.pictures:
            sequence.pictures.fill(sequence.cursor, tokens, picture_rows)
        if self.tree is not None:
            places = {ROOT: ROOT}
            for place, node in enumerate(self.nodes):
                places[node] = place
                tokens.append(self.tree.tokens[node])
                parents.append(places[self.tree.parents[node]])
                self._children[parents[-1], tokens[-1]] = place
        return pool.span(sequence.table, tokens, self.end, parents, self.wanted + len(parents))

    def read_prompt(self, first_row: int) -> bool:
        """Takes the prompt's logits, which start at `first_row`. Returns whether a walk follows."""
        for row in range(first_row, first_row + self.wanted - self.walks):
            self.sequence.score_prompt(row)
        self.root_row = first_row + self.wanted - 1
        self.sequence.steps += self.walks
        self.sequence.drafted += len(self.nodes)
        return self.walks

    def advance(self, mask: NDArray[np.int32] | None) -> bool:
        """Emits the model's pick at the node reached. If it was guessed, moves there and returns True."""
        place = self.path[-1] if self.path else ROOT
        token = self.sequence.emit(self.root_row + 1 + place, mask)
        if token is None or (child := self._children.get((place, token))) is None:
            return False
        self.path.append(child)
        assert self.tree is not None
        sequence = self.sequence
        answered = len(sequence.tokens) - sequence.prompt_length
        sequence.guessed_by[answered - 1] = self.tree.drafters[self.nodes[child]]
        return True
