"""Pictures as pixels: reading them from what clients send, within limits, and resizing them."""

from longstride._native import Filter
from longstride.pictures.decoding import PictureError, Pixels, Source, decode
from longstride.pictures.resizing import resize

__all__ = ["Filter", "PictureError", "Pixels", "Source", "decode", "resize"]
