"""One short file per architecture: its config and its maths."""

from longstride.models.gemma4_assistant import read as read_assistant
from longstride.models.protocols import Architecture, Head
from longstride.models.registry import built_in_head, is_assistant, is_trained_head, read_architecture, record
from longstride.models.settings import text_config

__all__ = [
    "Architecture",
    "Head",
    "built_in_head",
    "is_assistant",
    "is_trained_head",
    "read_architecture",
    "read_assistant",
    "record",
    "text_config",
]
