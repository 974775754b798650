"""Drafters that read a recorded sequence's true answer, and so are exactly as right as a test wants."""

from longstride.speculation.drafters.protocol import Drafter
from longstride.speculation.tree import ROOT, Odds


class _Cheat(Drafter):
    def __init__(self, name):
        self.name = name
        self.odds = Odds([0.5])
        self.subjects = set()

    def propose(self, drafts, floor):
        for draft in drafts:
            self.subjects.add(draft.subject)
            self.guess(draft)

    def release(self, subject):
        self.subjects.discard(subject)

    def add(self, draft, parent, token):
        return draft.tree.add(parent, token, self.name, self.odds, 0)


class RightFor(_Cheat):
    """A chain of `length` guesses that is wrong after `right`. It ignores the request's token limit."""

    def __init__(self, right, length=8):
        super().__init__(f"right for {right}")
        self.right, self.length = right, length

    def guess(self, draft):
        node = ROOT
        for depth, token in enumerate(draft.subject.future[: self.length]):
            node = self.add(draft, node, token ^ 1 if depth == self.right else token)


class RandomTrees(_Cheat):
    """Hides the true path, to a random depth, among wrong branches that use the same tokens."""

    def __init__(self, rng, decoys=range(256)):
        super().__init__("random trees")
        self.rng, self.decoys = rng, decoys

    def guess(self, draft):
        rng, future = self.rng, draft.subject.future[: self.rng.randrange(12)]
        nodes, tip, depth = [ROOT], ROOT, 0
        for _ in range(rng.randrange(draft.max_nodes + 1)):
            if depth < len(future) and rng.random() < 0.4:
                tip = self.add(draft, tip, future[depth])
                nodes.append(tip)
                depth += 1
            else:
                token = rng.choice(future if future and rng.random() < 0.5 else self.decoys)
                nodes.append(self.add(draft, rng.choice([tip, rng.choice(nodes)]), token))
