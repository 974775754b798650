"""Qwen2 and Qwen2.5: Llama with biased queries, keys and values, and an optional window on some layers."""

from longstride.checkpoints import Config
from longstride.models import llama
from longstride.models.decoder import Decoder


def read(config: Config) -> Decoder:
    model = llama.read(config, default_positions=32768)
    return with_window(model.with_attention(qkv_bias=True, output_bias=False), config)


def with_window(model: Decoder, config: Config) -> Decoder:
    if not config.flag("use_sliding_window", False):
        return model
    return llama.with_window(model, config, config.integer("max_window_layers", 28, minimum=0))
