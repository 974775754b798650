"""Qwen3.5's text model, dense or with experts: gated delta nets, and gated attention every few layers."""

import math
from dataclasses import dataclass, replace

import numpy as np

from longstride.checkpoints import Config
from longstride.errors import ModelError
from longstride.graph import Gate, Graph, Routing, Value
from longstride.models import settings
from longstride.models.block import Attention, Block, Mlp, Norm
from longstride.models.decoder import Decoder
from longstride.models.rope import read_rope


@dataclass(frozen=True)
class DeltaNet:
    """A gated delta net: linear attention with a recurrent state in place of keys and values."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int
    norm: Norm

    def __call__(self, g: Graph, x: Value, layer: str, narrow: bool) -> Value:
        name, size = f"{layer}linear_attn", self.key_size
        keys, values = self.key_heads * size, self.value_heads * self.value_size
        b, a = g.linear(x, name, precise=True, in_proj_b=self.value_heads, in_proj_a=self.value_heads)
        qkv, z = g.linear(x, name, in_proj_qkv=2 * keys + values, in_proj_z=values)
        qkv = g.convolve(qkv, f"{name}.conv1d", self.taps)
        # Unit length is an RMS norm over the root of the size. Queries are divided by that root again.
        q = g.rms_norm(qkv.columns(0, keys), np.full(size, 1 / size, np.float32), 1e-6 / size)
        k = g.rms_norm(qkv.columns(keys, keys), np.full(size, 1 / math.sqrt(size), np.float32), 1e-6 / size)
        mixed = g.delta_rule(q, k, qkv.columns(2 * keys, values), b, a, name, size)
        mixed = g.gated(z, self.norm(g, mixed, f"{name}.norm", self.value_size), Gate.silu)
        (mixed,) = g.linear(mixed, name, out_proj=x.width)
        return g.wanted_rows(mixed) if narrow else mixed


@dataclass(frozen=True)
class Moe:
    """A mixture of experts, beside one gated expert that all tokens share."""

    shared: Mlp
    count: int
    chosen: int
    intermediate: int

    def __call__(self, g: Graph, x: Value, layer: str) -> Value:
        scores, gate = g.linear(x, f"{layer}mlp", precise=True, gate=self.count, shared_expert_gate=1)
        shared = g.gated(gate, self.shared(g, x, layer), Gate.sigmoid)
        experts = g.weights.experts(f"{layer}mlp.experts", self.count, x.width, self.intermediate)
        return g.add(g.experts(x, scores, Routing(self.chosen), experts, Gate.silu), shared)


class Qwen35(Decoder):
    """A decoder whose checkpoint may hold the head of qwen3_5_mtp.py."""


def read(outer: Config) -> Qwen35:
    config = settings.text_config(outer)
    settings.require_activation(config, "hidden_act", ["silu", "swish"])
    experts = config.integer("num_experts", 256) if "moe" in outer.text("model_type") else 0
    interval = config.integer("full_attention_interval", 4)
    kinds = settings.layer_kinds(config, "linear_attention", interval, 40 if experts else 32)
    settings.require_attention(config, kinds)
    norm, bias = Norm(config.number("rms_norm_eps", 1e-6), plus=1), config.flag("attention_bias", False)
    delta = DeltaNet(
        config.integer("linear_num_key_heads", 16),
        config.integer("linear_num_value_heads", 32),
        config.integer("linear_key_head_dim", 128),
        config.integer("linear_value_head_dim", 128),
        config.integer("linear_conv_kernel_dim", 4, minimum=2),
        Norm(norm.epsilon),
    )
    if delta.taps > 8 or delta.key_size > 4096:
        raise ModelError(f"{config.source}: a delta net may have up to 8 taps, and keys of up to 4096.")
    heads = config.integer("num_attention_heads", 16)
    kv_heads = config.integer("num_key_value_heads", 2 if experts else 4)
    settings.require_shared_heads(config, heads, kv_heads)
    settings.require_shared_heads(config, delta.value_heads, delta.key_heads, "delta-net")
    size, max_positions = config.integer("head_dim", 256), config.integer("max_position_embeddings", 32768)
    rope = read_rope(config, size, max_positions, rotated_share=0.25)
    rope = replace(rope, axes=_interleaved_axes(config, len(rope.frequencies)))
    attention = Attention(heads, kv_heads, size, rope, qk_norm=norm, gated=True, fused=False)
    mlp = _read_moe(config, experts) if experts else Mlp(config.integer("intermediate_size", 12288))
    return Qwen35(
        vocabulary=config.integer("vocab_size", 248320),
        hidden=config.integer("hidden_size", 2048 if experts else 4096),
        blocks=[Block(attention if kind == settings.GLOBAL else delta, mlp, norm) for kind in kinds],
        norm=norm,
        max_positions=max(max_positions, rope.stretched_positions),
        tied_head=outer.flag("tie_word_embeddings", False) or config.flag("tie_word_embeddings", False),
    ).with_attention(qkv_bias=bias, output_bias=bias)


def _interleaved_axes(config: Config, pairs: int) -> tuple[int, ...]:
    """Returns M-RoPE's axis for each pair. They take turns, and those past their share follow the text."""
    shares = settings.rope_section(config).integers("mrope_section") or [11, 11, 10]
    if len(shares) < 3:
        raise ModelError(f"{config.source}: 'mrope_section' must have a number for each of three axes.")
    return tuple(pair % 3 if pair // 3 < shares[pair % 3] else 0 for pair in range(pairs))


def _read_moe(config: Config, count: int) -> Moe:
    shared = Mlp(config.integer("shared_expert_intermediate_size", 512), name="mlp.shared_expert")
    chosen = settings.chosen_of(config, "num_experts_per_tok", count, 8)
    return Moe(shared, count, chosen, config.integer("moe_intermediate_size", 512))
