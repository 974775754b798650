"""The drafter `mtp`, with a record of what its head computed."""

from dataclasses import dataclass

import numpy as np

from longstride.cache import pages_for
from longstride.graph import Span
from longstride.speculation.drafters.mtp import MtpDrafter
from longstride.speculation.tree import ROOT


@dataclass
class Scored:
    """The head's logits after the first `length` tokens of a sequence and a `path` of guesses."""

    subject: object
    length: int
    path: tuple
    logits: np.ndarray


class WatchedMtp(MtpDrafter):
    def __init__(self, model):
        super().__init__(model.head)
        self.scored = []

    def of(self, subject):
        return [row for row in self.scored if row.subject is subject]

    def _add_guesses(self, draft, node, depth, row):
        path, at = (), node
        while at != ROOT:
            path, at = (draft.tree.tokens[at], *path), draft.tree.parents[at]
        logits = self._program.logits.array()[row].copy()
        self.scored.append(Scored(draft.subject, len(draft.subject.tokens), path, logits))
        super()._add_guesses(draft, node, depth, row)


def score_everything(monkeypatch):
    """The head passes over no node for being unlikely, or for having likely guesses under it already."""
    monkeypatch.setattr("longstride.speculation.drafters.scoring._WORTH_SCORING", 0)
    monkeypatch.setattr("longstride.speculation.drafters.scoring.expected_under", lambda *_: [1.0])


def draft_chains(monkeypatch):
    """The head guesses only its favourite, as deep as it may, like the usual drafting loop."""
    score_everything(monkeypatch)
    monkeypatch.setattr("longstride.speculation.drafters.scoring._MAX_SIBLINGS", 1)


def assert_as_if_fresh(model, rows):
    """Each row has the bits that the head gives after a plain prefill. This writes over the model's cache."""
    for row in rows:
        text, pages = row.subject.tokens[: row.length], range(pages_for(row.length + len(row.path)))
        assert model.program.run([Span(text[:-1], row.length - 1, (), pages, 1, window_pages=pages)])
        for depth, token in enumerate((text[-1], *row.path)):
            assert model.head.run(
                [Span([token], row.length, range(-1, depth - 1), pages, 1, window_pages=pages)]
            )
        assert model.head.logits.array()[0].tobytes() == row.logits.tobytes(), (row.length, row.path)
