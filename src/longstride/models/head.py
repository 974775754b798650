"""The interface of a multi-token-prediction head. Its methods record ops, once, at load."""

from typing import Protocol

from longstride.graph import Graph, Value


class Head(Protocol):
    """A multi-token-prediction head. All that it knows of a sequence lies in the model's own cache.

    So it is batched, rolled back and shared by prefix as the model is, and never has to catch up.
    """

    @property
    def reads_every_row(self) -> bool: ...

    def follow(self, g: Graph, states: Value) -> None:
        """Adds to the model's pass whatever the head needs in the cache."""

    def logits(self, g: Graph) -> Value:
        """Records the head's own pass. It writes to slots that the model has yet to reach."""
