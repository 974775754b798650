"""Llama, and the decoder that Mistral and Qwen vary."""

import math
from collections.abc import Container
from dataclasses import dataclass, replace

from longstride.checkpoints import Config
from longstride.graph import Gate, Graph, Value
from longstride.models import settings
from longstride.models.rope import Rope, read_rope


@dataclass(frozen=True)
class Llama:
    vocabulary: int
    hidden: int
    intermediate: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    epsilon: float
    rope: Rope
    max_positions: int
    tied_head: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool = False
    window: int | None = None
    unwindowed_layers: Container[int] = ()

    def states(self, g: Graph, *, every_row: bool) -> Value:
        x = g.embed("model.embed_tokens", self.vocabulary, self.hidden)
        rotations = g.rotations(self.rope.frequencies, self.rope.magnitude)
        for index in range(self.layers):
            layer = f"model.layers.{index}"
            queries = self._store_keys(
                g, g.rms_norm(x, f"{layer}.input_layernorm", self.epsilon), layer, rotations
            )
            if (
                index == self.layers - 1 and not every_row
            ):  # the other rows have given the cache all that it needs
                queries = g.wanted_rows(queries)
            window = None if index in self.unwindowed_layers else self.window
            mixed = g.attend(layer, queries, 1 / math.sqrt(self.head_size), window)
            x = g.add(x, *g.linear(mixed, f"{layer}.self_attn", bias=self.output_bias, o_proj=self.hidden))
            normed = g.rms_norm(x, f"{layer}.post_attention_layernorm", self.epsilon)
            x = g.add(x, g.mlp(normed, f"{layer}.mlp", self.intermediate, Gate.silu, bias=self.mlp_bias))
        return g.rms_norm(x, "model.norm", self.epsilon)

    def logits(self, g: Graph, states: Value) -> Value:
        return g.logits(states, self.vocabulary, tied=self.tied_head)

    def _store_keys(self, g: Graph, x: Value, layer: str, rotations: Value) -> Value:
        """Returns the queries, which come from the same product."""
        name, size, kv_width = f"{layer}.self_attn", self.head_size, self.kv_heads * self.head_size
        q, k, v = g.linear(
            x, name, bias=self.qkv_bias, q_proj=self.heads * size, k_proj=kv_width, v_proj=kv_width
        )
        if self.qk_norm:
            q = g.rms_norm(q, f"{name}.q_norm", self.epsilon, size)
            k = g.rms_norm(k, f"{name}.k_norm", self.epsilon, size)
        g.cache(layer, g.rotate(k, rotations, size), v, size)
        return g.rotate(q, rotations, size)


def read(config: Config, *, default_head_size: int | None = None, default_positions: int = 2048) -> Llama:
    hidden, heads = config.integer("hidden_size"), config.integer("num_attention_heads")
    kv_heads = config.integer("num_key_value_heads", heads)
    head_size = config.integer("head_dim", default_head_size or hidden // heads)
    settings.require_shared_heads(config, heads, kv_heads)
    settings.require_activation(config, "hidden_act", ["silu", "swish"])
    max_positions = config.integer("max_position_embeddings", default_positions)
    rope = read_rope(config, head_size, max_positions)
    return Llama(
        vocabulary=config.integer("vocab_size"),
        hidden=hidden,
        intermediate=config.integer("intermediate_size"),
        layers=config.integer("num_hidden_layers"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        epsilon=config.number("rms_norm_eps", 1e-6),
        rope=rope,
        max_positions=max(max_positions, rope.stretched_positions),
        tied_head=config.flag("tie_word_embeddings", False),
        qkv_bias=config.flag("attention_bias", False),
        output_bias=config.flag("attention_bias", False),
        mlp_bias=config.flag("mlp_bias", False),
    )


def with_window(model: Llama, config: Config, first_windowed: int = 0) -> Llama:
    """The config's window: on the layers that `layer_types` names, or else from `first_windowed` on."""
    full: Container[int] = range(first_windowed)
    if "layer_types" in config:
        kinds = settings.layer_kinds(config, "sliding_attention", 1)
        full = {index for index, kind in enumerate(kinds) if kind == "full_attention"}
    return replace(model, window=config.integer("sliding_window", None), unwindowed_layers=full)
