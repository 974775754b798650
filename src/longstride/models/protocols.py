"""What the engine asks of an architecture. Its methods record ops, once, at load."""

from typing import Protocol

from longstride.graph import Graph, Value


class Architecture(Protocol):
    @property
    def max_positions(self) -> int: ...

    @property
    def vocabulary(self) -> int: ...

    @property
    def hidden(self) -> int: ...

    @property
    def tied_head(self) -> bool: ...

    def states(self, g: Graph, *, every_row: bool) -> Value:
        """From tokens to the hidden states after the final norm: the wanted rows', unless `every_row`."""

    def logits(self, g: Graph, states: Value) -> Value: ...


class Head(Protocol):
    """A multi-token-prediction head. All that it knows of a sequence lies in the model's own cache.

    So it is batched, rolled back and shared by prefix as the model is, and never has to catch up.
    """

    @property
    def reads_every_row(self) -> bool: ...

    def follow(self, g: Graph, states: Value) -> None:
        """Adds to the model's pass whatever the head needs in the cache."""

    def logits(self, g: Graph) -> Value:
        """The head's own pass, beside the model's. It writes to slots that the model has yet to reach."""
