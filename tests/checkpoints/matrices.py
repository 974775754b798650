"""What the kernels hold once tensors are packed."""

import numpy as np

from longstride import _native
from longstride.checkpoints.packing import stack

RUNTIME = _native.Runtime(_native.instruction_sets()[0], 2)


def packed_weights(tensor, requested=None):
    (weights,) = stack([tensor], requested)
    matrix = weights.pack(RUNTIME, lambda _: None)
    return np.array([matrix.unpack_row(row) for row in range(tensor.shape[0])], np.float32)


def bits_per_weight(tensor, requested=None):
    (weights,) = stack([tensor], requested)
    return 8 * weights.packed_bytes / np.prod(tensor.shape)
