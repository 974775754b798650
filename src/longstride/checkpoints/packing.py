"""Packs a checkpoint's matrices into the kernels' formats, straight from the mapped files."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from longstride import _native
from longstride.checkpoints.tensor import Tensor
from longstride.errors import ModelError

# Packing a block at a time bounds resident memory, and lets Ctrl-C and the progress bar through.
_BLOCK_BYTES = 32 << 20


def whole_panels(rows: int) -> int:
    return -(-rows // _native.PANEL) * _native.PANEL


@dataclass(frozen=True, eq=False)
class StackedWeights:
    """Matrices that read the same input, stacked so that one pass streams them all. Each starts a panel."""

    tensors: tuple[Tensor, ...]
    format: _native.Format

    @property
    def starts(self) -> list[int]:
        starts = [0]
        for tensor in self.tensors[:-1]:
            starts.append(starts[-1] + whole_panels(tensor.shape[0]))
        return starts

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = self.tensors[-1].shape
        return self.starts[-1] + rows, columns

    @property
    def packed_bytes(self) -> int:
        return _native.Matrix.packed_bytes(self.format, *self.shape)

    def pack(self, runtime: _native.Runtime, advance: Callable[[float], None]) -> _native.Matrix:
        """`advance` is told of each further share of `packed_bytes` that is done."""
        matrix = _native.Matrix(runtime, self.format, *self.shape)
        for tensor, start in zip(self.tensors, self.starts, strict=True):
            row_bytes = len(tensor.data) // tensor.shape[0]
            block_rows = whole_panels(-(-_BLOCK_BYTES // row_bytes))
            for row in range(0, tensor.shape[0], block_rows):
                block = tensor.data[row * row_bytes : (row + block_rows) * row_bytes]
                if not matrix.pack(start + row, block, _native.Dtype[tensor.dtype]):
                    raise damaged(tensor)
                advance(self.packed_bytes * (len(block) // row_bytes) / self.shape[0])
            tensor.release()
        return matrix


def stack(
    tensors: Sequence[Tensor], requested: _native.Format | None, *, vocabulary: bool = False
) -> list[StackedWeights]:
    """Matrices that read the same input, in order, in as few stacks as their formats allow."""
    # At 4 bits the vocabulary's matrices cost far more accuracy than they save time.
    if requested is None or (vocabulary and requested is _native.Format.q4):
        requested = _native.Format.q8
    return [StackedWeights(tuple(tensors), requested)]


def damaged(tensor: Tensor) -> ModelError:
    return ModelError(
        f"Tensor '{tensor.name}' holds NaN, infinite or absurdly large values: the checkpoint is damaged."
    )
