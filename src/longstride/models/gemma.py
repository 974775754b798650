"""The decoder of Gemma 4, which Gemma 3 and the assistant vary."""

import math
from dataclasses import dataclass

import numpy as np

from longstride.graph import Gate, Graph, Value
from longstride.models.rope import Rope


@dataclass(frozen=True, eq=False)
class Attention:
    """One of a model's two kinds of layer: sliding or global."""

    name: str
    kv_heads: int
    head_size: int
    rope: Rope
    window: int | None
    keys_as_values: bool = False


@dataclass(frozen=True)
class Experts:
    count: int
    chosen: int
    intermediate: int


@dataclass(frozen=True)
class Gemma:
    vocabulary: int
    hidden: int
    intermediate: int
    heads: int
    layers: list[Attention]
    epsilon: float
    max_positions: int
    tied_head: bool
    bias: bool
    logit_cap: float | None
    dtype: str  # that it was trained in, to which its embeddings' factors were rounded
    shared_layers: int = 0  # the last ones, which read the keys and values of earlier layers
    shared_intermediate: int = 0
    per_layer_size: int = 0
    experts: Experts | None = None
    attention_scale: float = 1.0
    third_generation: bool = False  # norms multiply by 1 + w; values and layers' outputs are left alone

    def embed(self, g: Graph) -> Value:
        x = g.embed("model.embed_tokens", self.vocabulary, self.hidden)
        return g.scale(x, _rounded(math.sqrt(self.hidden), self.dtype))

    def states(self, g: Graph, *, every_row: bool) -> Value:
        x = self.embed(g)
        per_layer = self._per_layer_inputs(g, x) if self.per_layer_size else None
        rotations = {
            kind: g.rotations(kind.rope.frequencies, kind.rope.magnitude)
            for kind in dict.fromkeys(self.layers)
        }
        own = len(self.layers) - self.shared_layers
        for index, kind in enumerate(self.layers):
            if index < own:
                queries = self._store_keys(g, x, index, rotations[kind])
            else:
                queries = self.queries(g, x, index)
            if index >= own - 1 and not every_row:  # the other rows have given the cache all that it needs
                queries = g.wanted_rows(queries)
            x = self.finish_layer(g, x, index, queries, rotations[kind], self.cache_layer(index))
            if per_layer:
                x = self._add_per_layer_input(g, x, index, per_layer)
            x = self.scale_layer(g, x, index)
        return self.norm(g, x, "model.norm")

    def logits(self, g: Graph, states: Value) -> Value:
        logits = g.logits(states, self.vocabulary, tied=self.tied_head)
        return g.soft_cap(logits, self.logit_cap) if self.logit_cap else logits

    def cache_layer(self, index: int) -> str:
        """A shared layer reads the last of its kind that has keys of its own."""
        own = min(index + 1, len(self.layers) - self.shared_layers)
        return f"model.layers.{max(i for i in range(own) if self.layers[i] is self.layers[index])}"

    def norm(self, g: Graph, x: Value, name: str, size: int | None = None) -> Value:
        return g.rms_norm(x, name, self.epsilon, size, plus=float(self.third_generation))

    def queries(self, g: Graph, x: Value, index: int) -> Value:
        """For a shared layer."""
        name = f"model.layers.{index}"
        g.weights.ignore(f"{name}.self_attn.k_", f"{name}.self_attn.v_")
        x, width = self.norm(g, x, f"{name}.input_layernorm"), self.heads * self.layers[index].head_size
        return g.linear(x, f"{name}.self_attn", bias=self.bias, q_proj=width)[0]

    def finish_layer(
        self,
        g: Graph,
        x: Value,
        index: int,
        queries: Value,
        rotations: Value,
        keys: str,
        *,
        anchored: bool = False,
    ) -> Value:
        """Attention from `queries` over the cache's layer `keys`, and then the feed-forward part."""
        name, kind = f"model.layers.{index}", self.layers[index]
        queries = g.rotate(
            self.norm(g, queries, f"{name}.self_attn.q_norm", kind.head_size), rotations, kind.head_size
        )
        mixed = g.attend(keys, queries, self.attention_scale, kind.window, anchored=anchored)
        (mixed,) = g.linear(mixed, f"{name}.self_attn", bias=self.bias, o_proj=self.hidden)
        x = g.add(x, self.norm(g, mixed, f"{name}.post_attention_layernorm"))

        inner = (
            self.shared_intermediate if index >= len(self.layers) - self.shared_layers else self.intermediate
        )
        fed = g.mlp(self.norm(g, x, f"{name}.pre_feedforward_layernorm"), f"{name}.mlp", inner, Gate.gelu)
        if self.experts:
            dense = self.norm(g, fed, f"{name}.post_feedforward_layernorm_1")
            fed = g.add(
                dense,
                self.norm(g, self._mix(g, x, name, self.experts), f"{name}.post_feedforward_layernorm_2"),
            )
        return g.add(x, self.norm(g, fed, f"{name}.post_feedforward_layernorm"))

    def scale_layer(self, g: Graph, x: Value, index: int) -> Value:
        if self.third_generation:
            return x
        return g.scale(x, float(g.weights.vector(f"model.layers.{index}.layer_scalar", 1)[0]))

    def _store_keys(self, g: Graph, x: Value, index: int, rotations: Value) -> Value:
        """Returns the queries, which come from the same product."""
        name, kind = f"model.layers.{index}", self.layers[index]
        size, kv_width = kind.head_size, kind.kv_heads * kind.head_size
        widths = {"q_proj": self.heads * size, "k_proj": kv_width} | (
            {} if kind.keys_as_values else {"v_proj": kv_width}
        )
        x = self.norm(g, x, f"{name}.input_layernorm")
        q, *kv = g.linear(x, f"{name}.self_attn", bias=self.bias, precise=False, **widths)
        k = g.rotate(self.norm(g, kv[0], f"{name}.self_attn.k_norm", size), rotations, size)
        v = kv[-1] if self.third_generation else g.rms_norm(kv[-1], np.ones(size, np.float32), self.epsilon)
        g.cache(name, k, v, size)
        return q

    def _mix(self, g: Graph, x: Value, name: str, experts: Experts) -> Value:
        scale = g.weights.vector(f"{name}.router.scale", self.hidden) / np.float32(math.sqrt(self.hidden))
        (scores,) = g.linear(
            g.rms_norm(x, scale, self.epsilon), f"{name}.router", precise=True, proj=experts.count
        )
        gains = g.weights.vector(f"{name}.router.per_expert_scale", experts.count).tolist()
        x = self.norm(g, x, f"{name}.pre_feedforward_layernorm_2")
        return g.experts(x, scores, f"{name}.experts", experts.intermediate, experts.chosen, Gate.gelu, gains)

    def _per_layer_inputs(self, g: Graph, x: Value) -> Value:
        size, width = self.per_layer_size, self.per_layer_size * len(self.layers)
        own = g.scale(
            g.look_up("model.embed_tokens_per_layer", self.vocabulary, width),
            _rounded(math.sqrt(size), self.dtype),
        )
        projected = g.scale(
            g.linear(x, "model", per_layer_model_projection=width)[0], 1 / math.sqrt(self.hidden)
        )
        return g.scale(
            g.add(own, self.norm(g, projected, "model.per_layer_projection_norm", size)), math.sqrt(0.5)
        )

    def _add_per_layer_input(self, g: Graph, x: Value, index: int, inputs: Value) -> Value:
        name, size = f"model.layers.{index}", self.per_layer_size
        (gate,) = g.linear(x, name, per_layer_input_gate=size)
        gated = g.gated(gate, inputs.columns(index * size, size), Gate.gelu)
        (projected,) = g.linear(gated, name, per_layer_projection=self.hidden)
        return g.add(x, self.norm(g, projected, f"{name}.post_per_layer_input_norm"))


def _rounded(value: float, dtype: str) -> float:
    fraction, exponent = math.frexp(value)
    bits = {"bfloat16": 8, "float16": 11}.get(dtype, 24)
    return math.ldexp(round(math.ldexp(fraction, bits)), exponent - bits)
