"""Mistral: Llama with an optional sliding window."""

from longstride.checkpoints import Config
from longstride.models import llama


def read(config: Config) -> llama.Llama:
    return llama.with_window(llama.read(config, default_positions=131072), config)
