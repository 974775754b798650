"""Packs a checkpoint's matrices into the kernels' formats, a block at a time from their files."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from longstride import _native
from longstride._native import Format
from longstride.checkpoints.scheme import QuantScheme
from longstride.checkpoints.tensor import Tensor, widen
from longstride.errors import ModelError


def whole_panels(rows: int) -> int:
    return -(-rows // _native.PANEL) * _native.PANEL


@dataclass(frozen=True, eq=False)
class StackedWeights:
    """Matrices that read the same input, stacked so that one pass streams them all. Each starts a panel.

    With a `scheme`, they keep their own codes, which its layout holds. Without, they are rounded to `format`.
    """

    tensors: tuple[Tensor, ...]
    format: Format
    scheme: QuantScheme | None = None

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
        if self.scheme and self.scheme.order is not None:
            columns = len(self.scheme.order)
        return _native.Matrix.packed_bytes(self._layout, rows, columns)

    @property
    def widened_types(self) -> set[str]:
        """The GGUF types that are rounded here to more bits than they have in their file."""
        kinds = (tensor.block_type for tensor in self.tensors if self.scheme is None and self.format.integer)
        return {kind.name for kind in kinds if kind and kind.bits < self.format.bits}

    def pack(self, runtime: _native.Runtime, advance: Callable[[float], None]) -> _native.Matrix:
        """Builds the native matrix, and tells `advance` of each share of `packed_bytes` as it is done."""
        order = self.scheme.order.tolist() if self.scheme and self.scheme.order is not None else []
        matrix = _native.Matrix(runtime, self._layout, *self.shape, order)
        row_bytes = self.packed_bytes / self.shape[0]
        for tensor, start in zip(self.tensors, self.starts, strict=True):
            scheme = self.scheme and tensor.scheme
            for rows in tensor.blocks():
                if not self._pack_block(tensor, scheme, rows, matrix, start + rows.start):
                    raise damaged(tensor)
                advance(row_bytes * (rows.stop - rows.start))
            tensor.release()
        return matrix

    def _pack_block(
        self, tensor: Tensor, scheme: QuantScheme | None, rows: slice, matrix: _native.Matrix, at: int
    ) -> bool:
        if scheme is None:
            dtype, data = tensor.read_floats(rows)
            return matrix.pack(at, data.reshape(-1), _native.Dtype[dtype])
        codes, scaling = tensor.read_quantized(rows)
        if self.scheme and self.scheme.scaling is not scheme.scaling:
            scaling = widen("f16", scaling).view(np.uint8)
        return matrix.pack_quantized(
            at, len(codes), codes.ravel(), scheme.fields, scheme.shift, scaling.ravel(), scheme.inline_scaling
        )

    @property
    def _layout(self) -> _native.Layout:
        if self.scheme is None:
            return _native.Layout(self.format, _native.Scaling.half, 1)
        return _native.Layout(self.format, self.scheme.scaling, self.scheme.span)


def stack(
    tensors: Sequence[Tensor], requested: Format | None, *, vocabulary: bool = False
) -> list[StackedWeights]:
    """Groups matrices that read the same input, in order, in as few stacks as their formats allow.

    A tensor keeps its scheme unless fewer bits, or bf16, are requested. Others are rounded, by default to q8.
    """
    # At 4 bits the vocabulary's matrices cost far more accuracy than they save time.
    if requested is None or (vocabulary and requested is Format.q4):
        requested = Format.q8
    runs: list[tuple[QuantScheme | None, list[Tensor]]] = []
    for tensor in tensors:
        scheme = tensor.scheme
        if scheme and not (requested.integer and scheme.format.bits <= requested.bits):
            scheme = None
        last = runs[-1][0] if runs else None
        shared = last.shared_with(scheme) if last and scheme else None
        if shared or (runs and not last and not scheme):
            runs[-1] = (shared, [*runs[-1][1], tensor])
        else:
            runs.append((scheme, [tensor]))
    return [
        StackedWeights(tuple(run), scheme.format if scheme else requested, scheme) for scheme, run in runs
    ]


def damaged(tensor: Tensor) -> ModelError:
    return ModelError(
        f"Tensor '{tensor.name}' holds NaN, infinite or absurdly large values: the checkpoint is damaged."
    )
