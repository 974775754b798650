"""The architectures. Each is one short file that reads a config into the parts of a shared decoder block."""

from longstride.models.decoder import Decoder
from longstride.models.encoder import Encoder
from longstride.models.gemma4_assistant import read as read_assistant
from longstride.models.head import Head
from longstride.models.registry import (
    built_in_head,
    is_assistant,
    is_encoder,
    is_trained_head,
    read_architecture,
    read_encoder,
    record,
    require_supported,
)
from longstride.models.settings import text_config

__all__ = [
    "Decoder",
    "Encoder",
    "Head",
    "built_in_head",
    "is_assistant",
    "is_encoder",
    "is_trained_head",
    "read_architecture",
    "read_assistant",
    "read_encoder",
    "record",
    "require_supported",
    "text_config",
]
