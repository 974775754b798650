"""Llama, and the decoder that Mistral and Qwen vary."""

import math
from collections.abc import Container
from dataclasses import dataclass, replace

from longstride.checkpoints import Config
from longstride.errors import ModelError
from longstride.graph import Graph, Value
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

    def forward(self, g: Graph) -> Value:
        x = g.embed("model.embed_tokens", self.vocabulary, self.hidden)
        rotations = g.rotations(self.rope.frequencies, self.rope.magnitude)
        for index in range(self.layers):
            layer = f"model.layers.{index}"
            window = None if index in self.unwindowed_layers else self.window
            normed = g.rms_norm(x, f"{layer}.input_layernorm", self.epsilon)
            mixed = self._attention(g, normed, f"{layer}.self_attn", rotations, window)
            if index == self.layers - 1:  # the other rows have now given the cache all that it needs
                x, mixed = g.wanted_rows(x), g.wanted_rows(mixed)
            x = g.add(x, *g.linear(mixed, f"{layer}.self_attn", bias=self.output_bias, o_proj=self.hidden))
            normed = g.rms_norm(x, f"{layer}.post_attention_layernorm", self.epsilon)
            x = g.add(x, self._mlp(g, normed, f"{layer}.mlp"))
        x = g.rms_norm(x, "model.norm", self.epsilon)
        return g.logits(
            x, "lm_head", self.vocabulary, tied_to="model.embed_tokens" if self.tied_head else None
        )

    def _attention(self, g: Graph, x: Value, name: str, rotations: Value, window: int | None) -> Value:
        size, kv_width = self.head_size, self.kv_heads * self.head_size
        q, k, v = g.linear(
            x, name, bias=self.qkv_bias, q_proj=self.heads * size, k_proj=kv_width, v_proj=kv_width
        )
        if self.qk_norm:
            q = g.rms_norm(q, f"{name}.q_norm", self.epsilon, size)
            k = g.rms_norm(k, f"{name}.k_norm", self.epsilon, size)
        cached = g.cache(g.rotate(k, rotations), v, size)
        return g.attend(g.rotate(q, rotations), cached, 1 / math.sqrt(size), window)

    def _mlp(self, g: Graph, x: Value, name: str) -> Value:
        gate, up = g.linear(
            x, name, bias=self.mlp_bias, gate_proj=self.intermediate, up_proj=self.intermediate
        )
        return g.linear(g.swiglu(gate, up), name, bias=self.mlp_bias, down_proj=self.hidden)[0]


def read(config: Config, *, default_head_size: int | None = None, default_positions: int = 2048) -> Llama:
    hidden, heads = config.integer("hidden_size"), config.integer("num_attention_heads")
    kv_heads = config.integer("num_key_value_heads", heads)
    head_size = config.integer("head_dim", default_head_size or hidden // heads)
    if heads % kv_heads:
        raise ModelError(f"{config.source}: {heads} attention heads cannot share {kv_heads} key-value heads.")
    if (activation := config.text("hidden_act", "silu")) not in ("silu", "swish"):
        raise ModelError(f"{config.source}: the activation '{activation}' is not supported; only silu is.")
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
    kinds = config.texts("layer_types")
    if kinds is None:
        full: Container[int] = range(first_windowed)
    elif len(kinds) == model.layers and set(kinds) <= {"full_attention", "sliding_attention"}:
        full = {index for index, kind in enumerate(kinds) if kind == "full_attention"}
    else:
        raise ModelError(
            f"{config.source}: 'layer_types' must be full_attention or sliding_attention "
            f"for each of {model.layers} layers."
        )
    return replace(model, window=config.integer("sliding_window", None), unwindowed_layers=full)
