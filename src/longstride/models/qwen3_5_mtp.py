"""Qwen3.5's multi-token-prediction head: one attention layer over a token and the state that predicted it.

The entry for token i and the state at i - 1 lies in slot i, so it depends only on the tokens up to its slot,
as the model's own entries do. Slot 0 has none. The model's pass writes them all, from its true states.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from longstride.errors import ModelError
from longstride.graph import Graph, Value
from longstride.models.block import Block
from longstride.models.qwen3_5 import Qwen35

# The output head is a third of the smallest model. Byte-pair merges are numbered from the commonest.
COMMON_TOKENS = 32768

_LAYER, _STATES = "mtp.layers.0.", "mtp.states"


@contextmanager
def _optional() -> Iterator[None]:
    """Adds to an error how to run without the head, which is loaded unasked."""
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
            self._block().store(g, self._input(g), _LAYER)

    @_optional()
    def logits(self, g: Graph) -> Value:
        x = self.target.norm(g, self._block()(g, self._input(g), _LAYER, narrow=True), "mtp.norm")
        g.remember(_STATES, x)
        return self.target.logits(g, x, COMMON_TOKENS)

    def _block(self) -> Block:
        return self.target.with_attention(first=1).blocks[min(self.target.attentions)]

    def _input(self, g: Graph) -> Value:
        model = self.target
        token = model.norm(g, model.embed(g), "mtp.pre_fc_norm_embedding")
        state = model.norm(g, g.previous(_STATES), "mtp.pre_fc_norm_hidden")
        return g.linear(g.concatenate(token, state), "mtp", fc=model.hidden)[0]
