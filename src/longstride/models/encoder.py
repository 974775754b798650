"""The post-norm encoder that BERT and its relatives share: from tokens to a state for each."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from longstride.graph import Activation, EncoderGraph, Gate, Value
from longstride.models.rope import Rope

# The program's inputs, with a number for each token.
POSITIONS, TYPES = "positions", "types"
_Bias: TypeAlias = NDArray[np.float32]


@dataclass(frozen=True)
class Names:
    """A family's names for its tensors, by default BERT's. Those after `layer` follow that prefix."""

    embedding_norm: str = "embeddings.LayerNorm"
    layer: str = "encoder.layer.{}."
    qkv: tuple[str, ...] = ("attention.self.query", "attention.self.key", "attention.self.value")  # or fused
    attention_output: str = "attention.output.dense"
    attention_norm: str = "attention.output.LayerNorm"
    gate: str | None = None  # of a SwiGLU, which takes the place of the activation
    up: str = "intermediate.dense"
    down: str = "output.dense"
    output_norm: str = "output.LayerNorm"


@dataclass(frozen=True, kw_only=True)
class Encoder:
    """An architecture, as its config describes it. Its methods record ops, once, at load."""

    vocabulary: int
    hidden: int
    layers: int
    heads: int
    intermediate: int
    epsilon: float
    max_positions: int
    token_types: int  # the rows of their table, if there is one
    names: Names = Names()
    activation: Activation = Activation.gelu
    bias: bool = True
    rope: Rope | None = None  # in place of a table of positions
    # RoBERTa's positions count on from its padding token's id, and that token has no place of its own.
    padding_token: int | None = None
    attention_bias: Callable[[EncoderGraph, "Encoder"], _Bias] | None = None

    def positions(self, tokens: NDArray[np.int32]) -> NDArray[np.intp]:
        """Returns each token's row in the table of positions."""
        if self.padding_token is None:
            return np.arange(len(tokens))
        counted = tokens != self.padding_token
        return np.where(counted, np.cumsum(counted), 0) + self.padding_token

    def states(self, g: EncoderGraph, keep: Callable[[Value], Value] | None) -> Value:
        """Records the pass. If `keep` picks one row of each span, most of the last layer runs on that."""
        x, names, norm = self._embed(g), self.names, self.names.embedding_norm
        bias = self.attention_bias(g, self) if self.attention_bias else None
        for index in range(self.layers):
            layer = names.layer.format(index)
            mixed = self._attend(g, x, norm, layer, bias)
            if keep and index == self.layers - 1:
                x, mixed = keep(x), keep(mixed)
            mixed = g.project(mixed, layer + names.attention_output, self.hidden, bias=self.bias)
            x = g.layer_norm(g.add(x, mixed), layer + names.attention_norm, self.epsilon)
            norm = layer + names.output_norm
            x = g.layer_norm(g.add(x, self._feed_forward(g, x, layer)), norm, self.epsilon)
        return x

    def _embed(self, g: EncoderGraph) -> Value:
        g.weights.ignore("embeddings.position_ids", "embeddings.token_type_ids")  # they only count
        x = g.embed("embeddings.word_embeddings", self.vocabulary, self.hidden)
        if self.token_types:
            x = g.add_table_rows(x, g.input(TYPES, 1), "embeddings.token_type_embeddings", self.token_types)
        if self.rope is None:
            rows = self.max_positions + (0 if self.padding_token is None else self.padding_token + 1)
            x = g.add_table_rows(x, g.input(POSITIONS, 1), "embeddings.position_embeddings", rows)
        return g.layer_norm(x, self.names.embedding_norm, self.epsilon)

    def _attend(self, g: EncoderGraph, x: Value, norm: str, layer: str, bias: _Bias | None) -> Value:
        size, width = self.hidden // self.heads, 3 * self.hidden // len(self.names.qkv)
        parts = [g.project_normed(x, norm, layer + name, width, bias=self.bias) for name in self.names.qkv]
        q, k, v = (part.columns(at, self.hidden) for part in parts for at in range(0, width, self.hidden))
        if self.rope:
            rotations = g.rotations(self.rope.frequencies, self.rope.magnitude)
            q, k = g.rotate(q, rotations, size), g.rotate(k, rotations, size)
        return g.attend_spans(q, k, v, size, 1 / math.sqrt(size), bias=bias)

    def _feed_forward(self, g: EncoderGraph, x: Value, layer: str) -> Value:
        def widened(name: str) -> Value:
            norm = layer + self.names.attention_norm
            return g.project_normed(x, norm, layer + name, self.intermediate, bias=self.bias)

        gate, up = self.names.gate, widened(self.names.up)
        inner = g.gated(widened(gate), up, Gate.silu) if gate else g.activate(up, self.activation)
        return g.project(inner, layer + self.names.down, self.hidden, bias=self.bias)
