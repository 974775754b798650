"""Mistral: Llama with an optional sliding window on every layer."""

from dataclasses import replace

from longstride.checkpoints import Config
from longstride.models import llama


def read(config: Config) -> llama.Llama:
    return replace(
        llama.read(config, default_positions=131072), window=config.integer("sliding_window", None)
    )
