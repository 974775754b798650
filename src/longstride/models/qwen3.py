"""Qwen3: Llama with each head's queries and keys normalised, and Qwen2's optional window."""

from dataclasses import replace

from longstride.checkpoints import Config
from longstride.models import llama, qwen2


def read(config: Config) -> llama.Llama:
    model = llama.read(config, default_head_size=128, default_positions=32768)
    return qwen2.with_window(replace(model, qk_norm=True), config)
