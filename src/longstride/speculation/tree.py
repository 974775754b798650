"""The tree that all drafters' guesses merge into, and the odds that say which are worth checking."""

from array import array
from collections.abc import Iterable

ROOT = -1  # the sequence's last token


class Odds:
    """How often each kind of guess that a drafter makes is right when its parent is."""

    _PRIOR_TRIALS = 8  # what the starting estimate counts for
    _MEMORY = 128  # older trials fade, so the odds follow the workload

    def __init__(self, priors: Iterable[float]) -> None:
        self.values = array("f", priors)
        self._trials = [self._PRIOR_TRIALS] * len(self.values)

    def record(self, feature: int, right: bool) -> None:
        trials = self._trials[feature] = min(self._trials[feature] + 1, self._MEMORY)
        self.values[feature] += (right - self.values[feature]) / trials


class DraftTree:
    """A tree of guessed tokens. Nodes are numbered as they are added, so parents precede children."""

    __slots__ = ("children", "drafters", "evidence", "likelihoods", "parents", "tokens")

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.parents: list[int] = []
        self.likelihoods: list[float] = []  # given the parent
        self.drafters: list[str] = []  # the most confident of those that guessed it
        self.evidence: list[list[tuple[Odds, int]]] = []
        self.children: dict[int, dict[int, int]] = {}  # by parent, then token

    def add(self, parent: int, token: int, drafter: str, odds: Odds, feature: int) -> int:
        """Adds a guess and returns its node, which another drafter may have guessed already."""
        likelihood = odds.values[feature]
        node = self.children.setdefault(parent, {}).setdefault(token, len(self.tokens))
        if node == len(self.tokens):
            self.tokens.append(token)
            self.parents.append(parent)
            self.likelihoods.append(likelihood)
            self.drafters.append(drafter)
            self.evidence.append([])
        elif likelihood > self.likelihoods[node]:
            self.likelihoods[node], self.drafters[node] = likelihood, drafter
        self.evidence[node].append((odds, feature))
        return node

    def revise(self, node: int, drafter: str, odds: Odds, feature: int) -> None:
        """Replaces a node's likelihood, for a drafter whose feature takes the present one into account.

        The node becomes that drafter's if it is now much likelier.
        """
        if odds.values[feature] > 1.5 * self.likelihoods[node]:
            self.drafters[node] = drafter
        self.likelihoods[node] = odds.values[feature]
        self.evidence[node].append((odds, feature))

    def chances(self) -> list[float]:
        """Each node's probability of being reached. Never above its parent's."""
        chances: list[float] = []
        for parent, likelihood in zip(self.parents, self.likelihoods, strict=True):
            chances.append(likelihood if parent == ROOT else chances[parent] * likelihood)
        return chances

    def path(self, emitted: list[int]) -> set[int]:
        """The nodes that came true, whether or not the model checked them."""
        nodes = [ROOT]
        for token in emitted:
            if (child := self.children.get(nodes[-1], {}).get(token)) is None:
                break
            nodes.append(child)
        return set(nodes[1:])

    def learn(self, node: int, emitted: list[int]) -> int | None:
        """Scores the guesses under `node` against what came next, whether or not the model checked them.

        Returns the node that `emitted` leads to, if guesses remain under it.
        """
        for token in emitted:
            children = self.children.get(node, {})
            for guess, child in children.items():
                for odds, feature in self.evidence[child]:
                    odds.record(feature, guess == token)
            if token not in children:
                return None
            node = children[token]
        return node if node in self.children else None
