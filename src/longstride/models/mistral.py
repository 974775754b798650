"""Mistral: Llama with an optional sliding window."""

from longstride.checkpoints import Config
from longstride.models import llama
from longstride.models.decoder import Decoder


def read(config: Config) -> Decoder:
    return llama.with_window(llama.read(config, default_positions=131072), config)
