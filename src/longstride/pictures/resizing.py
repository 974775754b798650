"""Resizes pixels in our own kernel. Pillow's weights come from libm, whose last bit varies by machine."""

import numpy as np

from longstride import _native
from longstride.pictures.decoding import Pixels


def resize(pixels: Pixels, height: int, width: int, method: _native.Filter) -> Pixels:
    if pixels.shape[:2] == (height, width):
        return pixels
    out = np.empty((height, width, 3), np.uint8)
    _native.resize(np.ascontiguousarray(pixels), method, out)
    return out
