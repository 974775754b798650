"""Qwen2 and Qwen2.5: Llama with biased queries, keys and values, and an optional window on some layers."""

from dataclasses import replace

from longstride.checkpoints import Config
from longstride.models import llama


def read(config: Config) -> llama.Llama:
    model = llama.read(config, default_positions=32768)
    return with_window(replace(model, qkv_bias=True, output_bias=False), config)


def with_window(model: llama.Llama, config: Config) -> llama.Llama:
    if not config.flag("use_sliding_window", False):
        return model
    return llama.with_window(model, config, config.integer("max_window_layers", 28, minimum=0))
