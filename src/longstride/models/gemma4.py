"""Gemma 4's text model, in all its variants."""

from dataclasses import replace

from longstride.checkpoints import Config
from longstride.errors import ModelError
from longstride.models import settings
from longstride.models.gemma import Attention, Experts, Gemma
from longstride.models.rope import Rope, scaled_rope

SLIDING, GLOBAL = "sliding_attention", "full_attention"


def read(outer: Config) -> Gemma:
    config = settings.text_config(outer)
    unified = "unified" in config.text("model_type", outer.text("model_type", ""))
    names = [*settings.layer_kinds(config, SLIDING, 6, 30)[:-1], GLOBAL]  # the last is always global
    max_positions = config.integer("max_position_embeddings", 262144 if unified else 131072)
    kinds = {name: _read_kind(config, name, names, max_positions, unified) for name in dict.fromkeys(names)}
    model = read_decoder(outer, [kinds[name] for name in names], max_positions, default_vocabulary=262144)

    shared = config.integer("num_kv_shared_layers", 0, minimum=0)
    if (
        shared
        and set(names[: max(0, len(names) - shared)]) != set(names)
        and "assistant" not in outer.text("model_type")
    ):
        raise ModelError(
            f"{config.source}: with {shared} shared layers, some have no keys and values to read."
        )
    per_layer_size = 0 if unified else config.integer("hidden_size_per_layer_input", 256, minimum=0)
    if per_layer_size and config.integer("vocab_size_per_layer_input", 262144, minimum=0) != model.vocabulary:
        raise ModelError(f"{config.source}: 'vocab_size_per_layer_input' must equal 'vocab_size'.")
    return replace(
        model,
        shared_layers=shared,
        shared_intermediate=model.intermediate * (2 if config.flag("use_double_wide_mlp", False) else 1),
        per_layer_size=per_layer_size,
        experts=_read_experts(config) if config.flag("enable_moe_block", False) else None,
    )


def read_decoder(
    outer: Config, layers: list[Attention], max_positions: int, default_vocabulary: int
) -> Gemma:
    """What Gemma 3 has too."""
    config = settings.text_config(outer)
    settings.require_activation(config, "hidden_activation", ["gelu_pytorch_tanh"])
    if config.get("use_bidirectional_attention") in (True, "all"):
        raise ModelError(f"{config.source}: this is an embedding model, whose attention is bidirectional.")
    heads = config.integer("num_attention_heads", 8)
    for kind in layers:
        settings.require_shared_heads(config, heads, kind.kv_heads)
    dtypes = (each.text(key, None) for each in (outer, config) for key in ("dtype", "torch_dtype"))
    return Gemma(
        vocabulary=config.integer("vocab_size", default_vocabulary),
        hidden=config.integer("hidden_size", 2304),
        intermediate=config.integer("intermediate_size", 9216),
        heads=heads,
        layers=layers,
        epsilon=config.number("rms_norm_eps", 1e-6),
        max_positions=max_positions,
        tied_head=outer.flag("tie_word_embeddings", config.flag("tie_word_embeddings", True)),
        bias=config.flag("attention_bias", False),
        logit_cap=settings.factor(config, "final_logit_softcapping"),
        dtype=next(filter(None, dtypes), "bfloat16"),
    )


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
    return Attention(
        name, kv_heads, head_size, _read_rope(config, name, head_size, max_positions), window, keys_as_values
    )


def _read_rope(config: Config, name: str, head_size: int, max_positions: int) -> Rope:
    usual = {"rope_type": "proportional", "partial_rotary_factor": 0.25} if name == GLOBAL else {}
    rope = config.section("rope_parameters").section(name) or Config(usual, config.source)
    return scaled_rope(rope, 1e6 if name == GLOBAL else 1e4, head_size, max_positions)


def _read_experts(config: Config) -> Experts:
    count = config.integer("num_experts")
    return Experts(
        count, settings.chosen_of(config, "top_k_experts", count), config.integer("moe_intermediate_size")
    )
