"""Gemma 4's text model, in all its variants."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from longstride.checkpoints import Config
from longstride.errors import ModelError
from longstride.graph import Gate, Graph, Routing, Value
from longstride.models import gemma, settings
from longstride.models.block import Attention, Mlp, Norm
from longstride.models.decoder import Decoder
from longstride.models.rope import scaled_rope
from longstride.models.settings import GLOBAL, SLIDING


@dataclass(frozen=True)
class Moe:
    """A dense network beside a mixture of experts. Each, and the router, normalises the input itself."""

    dense: Mlp
    norm: Norm
    count: int
    chosen: int
    intermediate: int

    def __call__(self, g: Graph, x: Value, layer: str) -> Value:
        dense = self.dense(g, self.norm(g, x, f"{layer}pre_feedforward_layernorm"), layer)
        dense = self.norm(g, dense, f"{layer}post_feedforward_layernorm_1")
        scale = g.weights.vector(f"{layer}router.scale", x.width) / np.float32(math.sqrt(x.width))
        routed = g.rms_norm(x, scale, self.norm.epsilon)
        (scores,) = g.linear(routed, f"{layer}router", precise=True, proj=self.count)
        gains = g.weights.vector(f"{layer}router.per_expert_scale", self.count).tolist()
        x = self.norm(g, x, f"{layer}pre_feedforward_layernorm_2")
        experts = g.weights.experts(f"{layer}experts", self.count, x.width, self.intermediate)
        mixed = g.experts(x, scores, Routing(self.chosen, gains), experts, Gate.gelu)
        return g.add(dense, self.norm(g, mixed, f"{layer}post_feedforward_layernorm_2"))


@dataclass(frozen=True)
class Gemma4(Decoder):
    """A decoder that adds a per-layer embedding to each block's output, if it has them, and scales it."""

    per_layer_size: int = 0
    per_layer_scale: float = 1.0

    def layer_ending(self, g: Graph, embedded: Value) -> Callable[[Value, int], Value]:
        size = self.per_layer_size
        inputs = self._per_layer_inputs(g, embedded) if size else None

        def finish_layer(x: Value, index: int) -> Value:
            name = f"model.layers.{index}"
            if inputs:
                (gate,) = g.linear(x, name, per_layer_input_gate=size)
                gated = g.gated(gate, inputs.columns(index * size, size), Gate.gelu)
                (projected,) = g.linear(gated, name, per_layer_projection=self.hidden)
                x = g.add(x, self.norm(g, projected, f"{name}.post_per_layer_input_norm"))
            return g.scale(x, float(g.weights.vector(f"{name}.layer_scalar", 1)[0]))

        return finish_layer

    def _per_layer_inputs(self, g: Graph, x: Value) -> Value:
        size, width = self.per_layer_size, self.per_layer_size * len(self.blocks)
        own = g.scale(g.look_up("model.embed_tokens_per_layer", self.vocabulary, width), self.per_layer_scale)
        x = g.scale(g.linear(x, "model", per_layer_model_projection=width)[0], 1 / math.sqrt(self.hidden))
        return g.scale(g.add(own, self.norm(g, x, "model.per_layer_projection_norm", size)), math.sqrt(0.5))


def read(outer: Config) -> Gemma4:
    config = settings.text_config(outer)
    unified = "unified" in config.text("model_type", outer.text("model_type", ""))
    names = [*settings.layer_kinds(config, SLIDING, 6, 30)[:-1], GLOBAL]  # the last is always global
    max_positions = config.integer("max_position_embeddings", 262144 if unified else 131072)
    kinds = {name: _read_kind(config, name, names, max_positions, unified) for name in dict.fromkeys(names)}
    model = gemma.read(outer, [kinds[name] for name in names], max_positions, vocabulary=262144, plus=0)

    assistant = "assistant" in outer.text("model_type")  # all its layers read the target's cache
    shared = len(names) if assistant else config.integer("num_kv_shared_layers", 0, minimum=0)
    own = max(0, len(names) - shared)
    if not assistant and set(names[:own]) != set(names):
        raise ModelError(
            f"{config.source}: with {shared} shared layers, some have no keys and values to read."
        )
    # A shared layer reads the last of its kind that has keys of its own.
    for kind, last in {name: index for index, name in enumerate(names[:own])}.items():
        readers = [index for index in range(own, len(names)) if names[index] == kind]
        model = model.with_attention(readers, source=f"model.layers.{last}.self_attn")
    blocks = model.with_attention(value_epsilon=model.norm.epsilon).blocks
    for index, block in enumerate(blocks):
        mlp = gemma.read_mlp(config, 2 if index >= own and config.flag("use_double_wide_mlp", False) else 1)
        blocks[index] = replace(block, feed_forward=mlp)
        if config.flag("enable_moe_block", False):
            count, inner = config.integer("num_experts"), config.integer("moe_intermediate_size")
            moe = Moe(mlp, model.norm, count, settings.chosen_of(config, "top_k_experts", count), inner)
            blocks[index] = replace(block, feed_forward=moe, pre_norms=(block.pre_norms[0], None))

    size = 0 if unified else config.integer("hidden_size_per_layer_input", 256, minimum=0)
    if size and config.integer("vocab_size_per_layer_input", 262144, minimum=0) != model.vocabulary:
        raise ModelError(f"{config.source}: 'vocab_size_per_layer_input' must equal 'vocab_size'.")
    fields = vars(replace(model, blocks=blocks, shared_layers=shared))
    return Gemma4(**fields, per_layer_size=size, per_layer_scale=gemma.embedding_scale(outer, size))


def _read_kind(config: Config, name: str, names: list[str], max_positions: int, unified: bool) -> Attention:
    kv_heads, head_size = config.integer("num_key_value_heads", 4), config.integer("head_dim", 256)
    keys_as_values = name == GLOBAL and config.flag("attention_k_eq_v", False)
    if "per_layer_config" in config:  # as transformers 5 saves it
        overrides = config.section("per_layer_config")
        by_layer = {key.lstrip("0") or "0": overrides.section(key) for key in overrides}
        for key in (key for layer in by_layer.values() for key in layer):
            if key not in ("num_key_value_heads", "head_dim"):
                raise ModelError(f"{config.source}: '{key}' is not supported in 'per_layer_config'.")
        shapes = {
            (layer.integer("num_key_value_heads", kv_heads), layer.integer("head_dim", head_size))
            for layer in (
                by_layer.get(str(i), Config({}, "")) for i, kind in enumerate(names) if kind == name
            )
        }
        if len(shapes) > 1:
            raise ModelError(f"{config.source}: 'per_layer_config' gives the {name} layers different shapes.")
        kv_heads, head_size = shapes.pop()
    elif name == GLOBAL:
        head_size = config.integer("global_head_dim", 512)
        kv_heads = config.integer("num_global_key_value_heads", kv_heads) if keys_as_values else kv_heads
    window = config.integer("sliding_window", 1024 if unified else 512) if name == SLIDING else None
    usual = {"rope_type": "proportional", "partial_rotary_factor": 0.25} if name == GLOBAL else {}
    scaling = config.section("rope_parameters").section(name) or Config(usual, config.source)
    rope = scaled_rope(scaling, 1e6 if name == GLOBAL else 1e4, head_size, max_positions)
    heads = config.integer("num_attention_heads", 8)
    key = "use_bidirectional_attention"
    usual_reach = "vision" if unified and not config.is_null(key) else None
    two_way = name == SLIDING and (config.get(key) or usual_reach) == "vision"
    return Attention(
        heads,
        kv_heads,
        head_size,
        rope,
        window,
        scale=1.0,
        keys_as_values=keys_as_values,
        whole_grids=two_way,
    )
