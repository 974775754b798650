"""The real drafters, with nothing left to timing, and ways to watch what they guess."""

from dataclasses import dataclass

from longstride.cache import PagePool
from longstride.speculation.drafters.model import ModelDrafter
from longstride.speculation.drafters.protocol import Drafter
from longstride.speculation.tree import ROOT
from tests.support.engine import scribble


class DraftProgram:
    """A draft model's program that keeps its passes."""

    def __init__(self, program):
        self._program = program
        self.passes = []

    def __getattr__(self, name):
        return getattr(self._program, name)

    def run(self, spans):
        self.passes.append([list(span[0]) for span in spans])
        return self._program.run(spans)

    @property
    def rows(self):
        return sum(len(tokens) for spans in self.passes for tokens in spans)


def model_drafter(model, *, pages=None):
    """A drafter with an empty cache, and its program. Only the latest of a model may run."""
    scribble(model.draft.program)
    program = DraftProgram(model.draft.program)
    drafter = ModelDrafter(program, PagePool.of(program), model.draft.context)
    drafter.pool.size = pages or drafter.pool.size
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

    def propose(self, drafts, floor):
        self.seen += [
            Seen(draft.subject, len(draft.subject.tokens) - draft.subject.prompt_length, draft.tree)
            for draft in drafts
        ]

    def guessed_at(self, subject):
        """The lengths of the answer at which there were guesses."""
        return [seen.emitted for seen in self.seen if seen.subject is subject and seen.tree.tokens]
