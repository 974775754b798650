"""The real drafters, with nothing left to timing, and ways to watch what they guess."""

from dataclasses import dataclass
from types import SimpleNamespace

from longstride.cache import PagePool
from longstride.speculation.drafters.model import ModelDrafter
from longstride.speculation.drafters.protocol import Drafter
from longstride.speculation.tree import ROOT
from tests.support.engine import scribble

PASS_SECONDS = 0.01


class DraftProgram:
    """A draft model's program that keeps its passes, and the clock by which each takes the same time."""

    def __init__(self, program):
        self._program = program
        self.passes, self.seconds, self.now = [], [PASS_SECONDS], 0.0

    def __getattr__(self, name):
        return getattr(self._program, name)

    def run(self, spans):
        self.passes.append([list(span[0]) for span in spans])
        self.now += PASS_SECONDS
        return self._program.run(spans)

    @property
    def rows(self):
        return sum(len(tokens) for spans in self.passes for tokens in spans)


def model_drafter(model, monkeypatch, *, pages=None):
    """A drafter with an empty cache, and its program. Only the latest of a model may run."""
    scribble(model.draft.program)
    program = DraftProgram(model.draft.program)
    monkeypatch.setattr(
        "longstride.speculation.drafters.scoring.time", SimpleNamespace(perf_counter=lambda: program.now)
    )
    drafter = ModelDrafter(program, PagePool.of(program), model.draft.context)
    drafter.pool.size = pages or drafter.pool.size
    program.passes.clear()
    return drafter, program


@dataclass
class Seen:
    subject: object
    emitted: int  # tokens of the answer that came before the tree
    tree: object

    def paths(self):
        """Each node's tokens, from the root."""
        paths = {ROOT: ()}
        for node, (parent, token) in enumerate(zip(self.tree.parents, self.tree.tokens, strict=True)):
            paths[node] = (*paths[parent], token)
        return list(paths.values())[1:]


class Watcher(Drafter):
    """Goes last, guesses nothing, and keeps every tree."""

    name = "watcher"

    def __init__(self):
        self.seen = []

    def propose(self, drafts, budget):
        self.seen += [
            Seen(draft.subject, len(draft.subject.tokens) - draft.subject.prompt_length, draft.tree)
            for draft in drafts
        ]

    def guessed_at(self, subject):
        """The lengths of the answer at which there were guesses."""
        return [seen.emitted for seen in self.seen if seen.subject is subject and seen.tree.tokens]
