"""One short file per architecture: its config and its maths."""

from longstride.models.registry import Architecture, read_architecture, record

__all__ = ["Architecture", "read_architecture", "record"]
