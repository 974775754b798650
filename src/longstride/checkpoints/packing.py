"""Packs a checkpoint's matrices into the kernels' formats, straight from the mapped files."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from longstride import _native
from longstride._native import Format
from longstride.checkpoints.grid import Grid
from longstride.checkpoints.tensor import Tensor, widen
from longstride.errors import ModelError


def whole_panels(rows: int) -> int:
    return -(-rows // _native.PANEL) * _native.PANEL


@dataclass(frozen=True, eq=False)
class StackedWeights:
    """Matrices that read the same input, stacked so that one pass streams them all. Each starts a panel.

    With a `grid`, they keep their own grids, which its layout holds. Without, they are rounded to `format`.
    """

    tensors: tuple[Tensor, ...]
    format: Format
    grid: Grid | None = None

    @property
    def starts(self) -> list[int]:
        return list(accumulate((whole_panels(tensor.shape[0]) for tensor in self.tensors[:-1]), initial=0))

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = self.tensors[-1].shape
        return self.starts[-1] + rows, columns

    @property
    def packed_bytes(self) -> int:
        rows, columns = self.shape
        if self.grid and self.grid.order is not None:
            columns = len(self.grid.order)
        return _native.Matrix.packed_bytes(self._layout, rows, columns)

    def pack(self, runtime: _native.Runtime, advance: Callable[[float], None]) -> _native.Matrix:
        """`advance` is told of each further share of `packed_bytes` that is done."""
        order = self.grid.order.tolist() if self.grid and self.grid.order is not None else []
        matrix = _native.Matrix(runtime, self._layout, *self.shape, order)
        row_bytes = self.packed_bytes / self.shape[0]
        for tensor, start in zip(self.tensors, self.starts, strict=True):
            grid = self.grid and tensor.grid
            for rows in tensor.blocks():
                if not self._pack_block(tensor, grid, rows, matrix, start + rows.start):
                    raise damaged(tensor)
                advance(row_bytes * (rows.stop - rows.start))
            tensor.release()
        return matrix

    def _pack_block(
        self, tensor: Tensor, grid: Grid | None, rows: slice, matrix: _native.Matrix, at: int
    ) -> bool:
        if grid is None:
            dtype, data = tensor.read_floats(rows)
            return matrix.pack(at, data.reshape(-1), _native.Dtype[dtype])
        codes, scaling = tensor.read_grid(rows)
        if not grid.is_sound(scaling):
            return False
        if self.grid and self.grid.scaling is not grid.scaling:
            scaling = widen("f16", scaling).view(np.uint8)
        matrix.pack_grid(at, len(codes), codes.reshape(-1), grid.fields, grid.shift, scaling.reshape(-1))
        return True

    @property
    def _layout(self) -> _native.Layout:
        if self.grid is None:
            return _native.Layout(self.format, _native.Scaling.half, 1)
        return _native.Layout(self.format, self.grid.scaling, self.grid.span)


def stack(
    tensors: Sequence[Tensor], requested: Format | None, *, vocabulary: bool = False
) -> list[StackedWeights]:
    """Matrices that read the same input, in order, in as few stacks as their formats allow.

    A tensor keeps its grid unless fewer bits, or bf16, are requested. Any other is rounded, by default to q8.
    """
    # At 4 bits the vocabulary's matrices cost far more accuracy than they save time.
    if requested is None or (vocabulary and requested is Format.q4):
        requested = Format.q8
    runs: list[tuple[Grid | None, list[Tensor]]] = []
    for tensor in tensors:
        grid = tensor.grid
        if grid and requested not in (Format.q8, grid.format):
            grid = None
        last = runs[-1][0] if runs else None
        shared = last.shared_with(grid) if last and grid else None
        if shared or (runs and not last and not grid):
            runs[-1] = (shared, [*runs[-1][1], tensor])
        else:
            runs.append((grid, [tensor]))
    return [StackedWeights(tuple(run), grid.format if grid else requested, grid) for grid, run in runs]


def damaged(tensor: Tensor) -> ModelError:
    return ModelError(
        f"Tensor '{tensor.name}' holds NaN, infinite or absurdly large values: the checkpoint is damaged."
    )
