"""Qwen3.5's text model, dense or with experts: gated delta nets, and gated attention every few layers."""

import math
from dataclasses import dataclass

import numpy as np

from longstride.checkpoints import Config
from longstride.errors import ModelError
from longstride.graph import Gate, Graph, Value
from longstride.models import settings
from longstride.models.rope import Rope, read_rope


@dataclass(frozen=True)
class DeltaNet:
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int


@dataclass(frozen=True)
class Qwen35:
    vocabulary: int
    hidden: int
    intermediate: int  # with experts, of the one that all tokens share
    recurrent: list[bool]  # by layer
    heads: int
    kv_heads: int
    head_size: int
    delta: DeltaNet
    epsilon: float
    rope: Rope
    max_positions: int
    tied_head: bool
    bias: bool
    experts: int
    chosen_experts: int
    expert_intermediate: int

    def embed(self, g: Graph) -> Value:
        return g.embed("model.embed_tokens", self.vocabulary, self.hidden)

    def states(self, g: Graph, *, every_row: bool) -> Value:
        x, rotations = self.embed(g), g.rotations(self.rope.frequencies, self.rope.magnitude)
        for index, recurrent in enumerate(self.recurrent):
            name, narrow = f"model.layers.{index}", index == len(self.recurrent) - 1 and not every_row
            normed = self.norm(g, x, f"{name}.input_layernorm")
            if recurrent:
                mixed = self._delta_net(g, normed, f"{name}.linear_attn")
            else:
                self.store_keys(g, normed, name, rotations)
                mixed = self.attend(g, g.wanted_rows(normed) if narrow else normed, name, rotations)
            x = self.feed_forward(g, g.add(x, g.wanted_rows(mixed) if narrow else mixed), name)
        return self.norm(g, x, "model.norm")

    def logits(self, g: Graph, states: Value, common: int | None = None) -> Value:
        return g.logits(states, self.vocabulary, tied=self.tied_head, common=common)

    def norm(self, g: Graph, x: Value, name: str, size: int | None = None) -> Value:
        return g.rms_norm(x, name, self.epsilon, size, plus=1)

    def store_keys(self, g: Graph, x: Value, layer: str, rotations: Value) -> None:
        name, size = f"{layer}.self_attn", self.head_size
        k, v = g.linear(x, name, bias=self.bias, k_proj=self.kv_heads * size, v_proj=self.kv_heads * size)
        g.cache(layer, g.rotate(self.norm(g, k, f"{name}.k_norm", size), rotations, size), v, size)

    def attend(self, g: Graph, x: Value, layer: str, rotations: Value, first: int = 0) -> Value:
        name, size = f"{layer}.self_attn", self.head_size
        q, gate = g.deinterleave(g.linear(x, name, bias=self.bias, q_proj=2 * self.heads * size)[0], size)
        q = g.rotate(self.norm(g, q, f"{name}.q_norm", size), rotations, size)
        mixed = g.gated(gate, g.attend(layer, q, 1 / math.sqrt(size), first=first), Gate.sigmoid)
        return g.linear(mixed, name, bias=self.bias, o_proj=self.hidden)[0]

    def feed_forward(self, g: Graph, x: Value, layer: str) -> Value:
        name, normed = f"{layer}.mlp", self.norm(g, x, f"{layer}.post_attention_layernorm")
        if not self.experts:
            return g.add(x, g.mlp(normed, name, self.intermediate, Gate.silu))
        scores, gate = g.linear(normed, name, precise=True, gate=self.experts, shared_expert_gate=1)
        shared = g.gated(
            gate, g.mlp(normed, f"{name}.shared_expert", self.intermediate, Gate.silu), Gate.sigmoid
        )
        mixed = g.experts(
            normed, scores, f"{name}.experts", self.expert_intermediate, self.chosen_experts, Gate.silu
        )
        return g.add(x, g.add(mixed, shared))

    def _delta_net(self, g: Graph, x: Value, name: str) -> Value:
        net, size = self.delta, self.delta.key_size
        keys, values = net.key_heads * size, net.value_heads * net.value_size
        b, a = g.linear(x, name, precise=True, in_proj_b=net.value_heads, in_proj_a=net.value_heads)
        qkv, z = g.linear(x, name, in_proj_qkv=2 * keys + values, in_proj_z=values)
        qkv = g.convolve(qkv, f"{name}.conv1d", net.taps)
        # Unit length is an RMS norm over the root of the size. Queries are divided by that root again.
        q = g.rms_norm(qkv.columns(0, keys), np.full(size, 1 / size, np.float32), 1e-6 / size)
        k = g.rms_norm(qkv.columns(keys, keys), np.full(size, 1 / math.sqrt(size), np.float32), 1e-6 / size)
        mixed = g.delta_rule(q, k, qkv.columns(2 * keys, values), b, a, name, size)
        mixed = g.gated(z, g.rms_norm(mixed, f"{name}.norm", self.epsilon, net.value_size), Gate.silu)
        return g.linear(mixed, name, out_proj=self.hidden)[0]


def read(outer: Config) -> Qwen35:
    config = settings.text_config(outer)
    settings.require_activation(config, "hidden_act", ["silu", "swish"])
    experts = config.integer("num_experts", 256) if "moe" in outer.text("model_type") else 0
    interval = config.integer("full_attention_interval", 4)
    kinds = settings.layer_kinds(config, "linear_attention", interval, 40 if experts else 32)
    if "full_attention" not in kinds:
        raise ModelError(f"{config.source}: a model with no full_attention layer is not supported.")
    delta = DeltaNet(
        config.integer("linear_num_key_heads", 16),
        config.integer("linear_num_value_heads", 32),
        config.integer("linear_key_head_dim", 128),
        config.integer("linear_value_head_dim", 128),
        config.integer("linear_conv_kernel_dim", 4, minimum=2),
    )
    if delta.taps > 8 or delta.key_size > 4096:
        raise ModelError(f"{config.source}: a delta net may have up to 8 taps, and keys of up to 4096.")
    heads = config.integer("num_attention_heads", 16)
    kv_heads = config.integer("num_key_value_heads", 2 if experts else 4)
    settings.require_shared_heads(config, heads, kv_heads)
    settings.require_shared_heads(config, delta.value_heads, delta.key_heads, "delta-net")
    head_size, max_positions = (
        config.integer("head_dim", 256),
        config.integer("max_position_embeddings", 32768),
    )
    rope = read_rope(config, head_size, max_positions, rotated_share=0.25)
    return Qwen35(
        vocabulary=config.integer("vocab_size", 248320),
        hidden=config.integer("hidden_size", 2048 if experts else 4096),
        intermediate=config.integer("shared_expert_intermediate_size", 512)
        if experts
        else config.integer("intermediate_size", 12288),
        recurrent=[kind == "linear_attention" for kind in kinds],
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        delta=delta,
        epsilon=config.number("rms_norm_eps", 1e-6),
        rope=rope,
        max_positions=max(max_positions, rope.stretched_positions),
        tied_head=outer.flag("tie_word_embeddings", False) or config.flag("tie_word_embeddings", False),
        bias=config.flag("attention_bias", False),
        experts=experts,
        chosen_experts=settings.chosen_of(config, "num_experts_per_tok", experts, 8) if experts else 0,
        expert_intermediate=config.integer("moe_intermediate_size", 512) if experts else 0,
    )
