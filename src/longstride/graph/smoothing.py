"""Moves the size of a norm's outlying channels from the activations into the weights that read them.

A few channels of an encoder's norms are far larger than the rest, and their weights far smaller. Rounded to 8
bits under one scale, such a channel costs the other 31 of its group most of their precision. Dividing it by
a factor, and multiplying its weights by the same, leaves the product as it was and halves the model's error.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from longstride._native import Format
from longstride.checkpoints import Checkpoint, Tensor
from longstride.checkpoints.model_file import StoredArray
from longstride.checkpoints.tensor import Bytes, DType, Rows, widen
from longstride.graph.weights import Weights

_SAMPLED_ROWS = 128  # of each matrix: enough to size its columns within a tenth, without reading it all
_MAX_FACTOR = 64


class SmoothedWeights(Weights):
    """Weights of which some matrices have had their columns multiplied by factors."""

    def __init__(self, checkpoint: Checkpoint, weight_format: Format | None) -> None:
        super().__init__(checkpoint, weight_format)
        self._factors: dict[str, NDArray[np.float32]] = {}

    def tensor(self, name: str, *shape: int) -> Tensor:
        tensor, factors = super().tensor(name, *shape), self._factors.get(name)
        return tensor if factors is None else _ScaledColumns(tensor.name, tensor.shape, tensor, factors)

    def smooth(self, norm: str, matrix: str, rows: int, columns: int) -> NDArray[np.float32] | None:
        """Scales a matrix that reads a norm's output, and returns the factors by which to divide its input.

        It applies only where we round floats to q8. A checkpoint's own codes stay as they are.
        """
        tensor = self.tensor(f"{matrix}.weight", rows, columns)
        (packed,) = self.stack([tensor])
        if packed.scheme or packed.format is not Format.q8:
            return None
        sample = tensor.rows(slice(0, _SAMPLED_ROWS)).to_float32()
        gains = np.abs(self.vector(f"{norm}.weight", columns)).astype(np.float64)
        # The root shares the excess equally between activations and weights, as SmoothQuant does. It feeds
        # the answer, so the sum is a running one, which has one order, and all else is exactly rounded.
        with np.errstate(all="ignore"):  # a column of zeros takes the largest factor, and 0 / 0 takes none
            sizes = np.add.accumulate(np.abs(sample), dtype=np.float64)[-1]
            ratios = np.sqrt(gains / np.median(gains) / (sizes / np.median(sizes)))
        factors: NDArray[np.float32] = np.fmin(np.fmax(ratios, 1), _MAX_FACTOR).astype(np.float32)
        self._factors[f"{matrix}.weight"] = factors
        return factors


@dataclass(frozen=True, eq=False)
class _ScaledColumns(Tensor):
    source: Tensor
    factors: NDArray[np.float32]

    def stored_arrays(self) -> Iterable[StoredArray]:
        return self.source.stored_arrays()

    def read_floats(self, rows: Rows) -> tuple[DType, Bytes]:
        values = widen(*self.source.read_floats(rows)).reshape(-1, len(self.factors))
        with np.errstate(over="ignore"):  # packing reports it
            return "f32", (values * self.factors).view(np.uint8)
