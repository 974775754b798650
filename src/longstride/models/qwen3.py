"""Qwen3: Llama with each head's queries and keys normalised, and Qwen2's optional window."""

from longstride.checkpoints import Config
from longstride.models import llama, qwen2
from longstride.models.decoder import Decoder


def read(config: Config) -> Decoder:
    model = llama.read(config, default_head_size=128, default_positions=32768)
    return qwen2.with_window(model.with_attention(qk_norm=model.norm), config)
