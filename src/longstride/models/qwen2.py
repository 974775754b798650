"""Qwen2 and Qwen2.5: Llama with biased queries, keys and values, and an optional window on some layers."""

from dataclasses import replace

from longstride.checkpoints import Config
from longstride.errors import ModelError
from longstride.models import llama


def read(config: Config) -> llama.Llama:
    model = llama.read(config, default_positions=32768)
    return with_window(replace(model, qkv_bias=True, output_bias=False), config)


def with_window(model: llama.Llama, config: Config) -> llama.Llama:
    if not config.flag("use_sliding_window", False):
        return model
    kinds = config.texts("layer_types")
    if kinds is None:
        full = frozenset(
            range(min(config.integer("max_window_layers", 28, minimum=0), model.layers, 1 << 16))
        )
    elif len(kinds) == model.layers and set(kinds) <= {"full_attention", "sliding_attention"}:
        full = frozenset(index for index, kind in enumerate(kinds) if kind == "full_attention")
    else:
        raise ModelError(
            f"{config.source}: 'layer_types' must be full_attention or sliding_attention "
            f"for each of {model.layers} layers."
        )
    return replace(model, window=config.integer("sliding_window", None), unwindowed_layers=full)
