"""Qwen3.5's multi-token-prediction head: one attention layer over a token and the state that predicted it.

The entry for token i and the state at i - 1 lies in slot i, so it depends only on the tokens up to its slot,
as the model's own entries do. Slot 0 has none. The model's pass writes them all, from its true states.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from longstride.errors import ModelError
from longstride.graph import Graph, Value
from longstride.models.qwen3_5 import Qwen35

# The output head is a third of the smallest model. Byte-pair merges are numbered from the commonest.
COMMON_TOKENS = 32768

_LAYER, _STATES = "mtp.layers.0", "mtp.states"


@contextmanager
def _optional() -> Iterator[None]:
    """The head is loaded unasked, so a fault in its tensors must say how to do without."""
    try:
        yield
    except ModelError as error:
        raise ModelError(
            f"{error} The model runs without the drafter 'mtp': name others with --drafters, or drafters=."
        ) from error


@dataclass(frozen=True)
class MtpHead:
    target: Qwen35
    reads_every_row: bool = True

    def follow(self, g: Graph, states: Value) -> None:
        g.remember(_STATES, states)
        with _optional():
            self._store_keys(g)

    @_optional()
    def logits(self, g: Graph) -> Value:
        model = self.target
        x, normed, rotations = self._store_keys(g)
        x = g.add(x, model.attend(g, g.wanted_rows(normed), _LAYER, rotations, first=1))
        x = model.norm(g, model.feed_forward(g, x, _LAYER), "mtp.norm")
        g.remember(_STATES, x)
        return model.logits(g, x, COMMON_TOKENS)

    def _store_keys(self, g: Graph) -> tuple[Value, Value, Value]:
        """Returns the layer's input, that normed, and the rotations."""
        model = self.target
        token = model.norm(g, model.embed(g), "mtp.pre_fc_norm_embedding")
        state = model.norm(g, g.previous(_STATES), "mtp.pre_fc_norm_hidden")
        (x,) = g.linear(g.concatenate(token, state), "mtp", fc=model.hidden)
        normed = model.norm(g, x, f"{_LAYER}.input_layernorm")
        rotations = g.rotations(model.rope.frequencies, model.rope.magnitude)
        model.store_keys(g, normed, _LAYER, rotations)
        return x, normed, rotations
