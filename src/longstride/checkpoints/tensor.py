"""A tensor as its checkpoint stores it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from longstride import _native
from longstride.checkpoints.model_file import StoredArray
from longstride.checkpoints.scheme import QuantScheme

DType = Literal["f32", "f16", "bf16"]
Bytes: TypeAlias = NDArray[np.uint8]
# Rows are counted through every dimension but the last.
Rows: TypeAlias = slice | NDArray[np.intp]

# Working a block at a time bounds resident memory, and lets Ctrl-C and the progress bar through.
_BLOCK_WEIGHTS = 8 << 20


class BlockType(NamedTuple):
    """One of GGUF's quantised types."""

    name: str
    bits: float  # that a weight takes in the file, scales included


@dataclass(frozen=True, eq=False)
class Tensor(ABC):
    """Weights in any encoding, of which nothing is read until it is asked for. See also `FloatTensor`."""

    name: str
    shape: tuple[int, ...]

    def to_float32(self) -> NDArray[np.float32]:
        """Returns an exact copy of the values, aligned and writable."""
        return widen(*self.read_floats(slice(None))).reshape(self.shape)

    def rows(self, chosen: Rows) -> "Tensor":
        """A matrix of some rows, counted through every dimension but the last. Copies nothing."""
        kept = range(self.row_count)[chosen] if isinstance(chosen, slice) else chosen
        return _SomeRows(self.name, (len(kept), self.shape[-1]), self, kept)

    def split(self, count: int) -> list["Tensor"]:
        """Cuts the rows into `count` equal matrices, as for experts that are stored together."""
        each = self.row_count // count
        return [self.rows(slice(index * each, (index + 1) * each)) for index in range(count)]

    def transposed_matrices(self) -> list["Tensor"]:
        """Returns the transpose of each matrix in a tensor of three dimensions. Copies nothing."""
        return [TransposedTensor.of(matrix) for matrix in self.split(self.shape[0])]

    def columns(self, order: NDArray[np.intp]) -> "Tensor":
        """The tensor whose column j is this one's column order[j]. Copies nothing, and keeps a scheme."""
        if not np.array_equal(np.sort(order), np.arange(self.shape[-1])):
            raise ValueError("The order must name each column once.")
        return _ReorderedColumns(self.name, self.shape, self, order)

    def same_bytes(self, other: "Tensor") -> bool:
        return self.shape == other.shape and all(
            np.array_equal(self.read_floats(rows)[1], other.read_floats(rows)[1]) for rows in self.blocks()
        )

    def release(self) -> None:
        """Frees whatever reading the tensor has left in memory. It stays valid."""
        for array in self.stored_arrays():
            array.release()

    def record_checksums(self) -> None:
        """Prepares a tensor that is read for as long as the model runs. See `StoredArray`."""
        for array in self.stored_arrays():
            array.record_checksums()

    @abstractmethod
    def stored_arrays(self) -> Iterable[StoredArray]:
        """Returns the parts of files that a read of the tensor goes to."""

    @abstractmethod
    def read_floats(self, rows: Rows) -> tuple[DType, Bytes]:
        """Reads the exact values of some rows, as contiguous little-endian bytes that may be unaligned."""

    @property
    def scheme(self) -> QuantScheme | None:
        """How the kernels hold a quantised tensor without rounding it again, if they can."""
        return None

    @property
    def block_type(self) -> BlockType | None:
        return None

    def read_quantized(self, rows: Rows) -> tuple[Bytes, Bytes]:
        """Reads the codes and the scaling of some rows, each contiguous. The tensor must have a scheme."""
        raise TypeError(f"Tensor '{self.name}' has no scheme.")

    @property
    def row_count(self) -> int:
        return math.prod(self.shape[:-1])

    def blocks(self) -> Iterator[slice]:
        """Splits the rows into blocks of a few megabytes, each of which starts a panel."""
        each = max(1, _BLOCK_WEIGHTS // (max(1, self.shape[-1]) * _native.PANEL)) * _native.PANEL
        return (slice(row, min(row + each, self.row_count)) for row in range(0, self.row_count, each))


@dataclass(frozen=True, eq=False)
class RowMajorTensor(Tensor):
    """A tensor stored row after row in `data`: bytes in memory, or in a file with a row of them for each."""

    data: Bytes | StoredArray = field(repr=False)

    def read_bytes(self, rows: Rows) -> Bytes:
        if isinstance(self.data, StoredArray):
            return self.data[rows]
        row_bytes = self.data.size // max(1, self.row_count)
        return np.ascontiguousarray(self.data.reshape(self.row_count, row_bytes)[rows])

    def stored_arrays(self) -> Iterable[StoredArray]:
        return [self.data] if isinstance(self.data, StoredArray) else []


@dataclass(frozen=True, eq=False)
class FloatTensor(RowMajorTensor):
    dtype: DType = "f32"

    @classmethod
    def of(cls, name: str, values: NDArray[np.floating]) -> "FloatTensor":
        """A tensor of values that were computed, not stored."""
        return cls(name, values.shape, np.ascontiguousarray(values, "<f4").reshape(-1).view(np.uint8))

    def read_floats(self, rows: Rows) -> tuple[DType, Bytes]:
        return self.dtype, self.read_bytes(rows)


@dataclass(frozen=True, eq=False)
class _SomeRows(Tensor):
    source: Tensor
    kept: range | NDArray[np.intp]

    def stored_arrays(self) -> Iterable[StoredArray]:
        return self.source.stored_arrays()

    def read_floats(self, rows: Rows) -> tuple[DType, Bytes]:
        return self.source.read_floats(self._in_source(rows))

    @property
    def scheme(self) -> QuantScheme | None:
        return self.source.scheme

    @property
    def block_type(self) -> BlockType | None:
        return self.source.block_type

    def read_quantized(self, rows: Rows) -> tuple[Bytes, Bytes]:
        return self.source.read_quantized(self._in_source(rows))

    def _in_source(self, rows: Rows) -> Rows:
        if not isinstance(self.kept, range):
            return self.kept[rows]
        if isinstance(rows, slice) and (run := self.kept[rows]).step == 1:
            return slice(run.start, run.stop)
        return np.arange(self.kept.start, self.kept.stop, self.kept.step)[rows]


@dataclass(frozen=True, eq=False)
class _ReorderedColumns(Tensor):
    source: Tensor
    order: NDArray[np.intp]

    def stored_arrays(self) -> Iterable[StoredArray]:
        return self.source.stored_arrays()

    def read_floats(self, rows: Rows) -> tuple[DType, Bytes]:
        dtype, data = self.source.read_floats(rows)
        return dtype, _elements(dtype, data).take(self.order, axis=1).view(np.uint8)

    @property
    def scheme(self) -> QuantScheme | None:
        scheme = self.source.scheme
        return scheme and scheme.with_columns(self.order)

    @property
    def block_type(self) -> BlockType | None:
        return self.source.block_type

    def read_quantized(self, rows: Rows) -> tuple[Bytes, Bytes]:
        return self.source.read_quantized(rows)


@dataclass(frozen=True, eq=False)
class TransposedTensor(Tensor):
    """A tensor with its last two dimensions swapped. Each read of it reads the whole source."""

    source: Tensor

    @classmethod
    def of(cls, source: Tensor) -> "TransposedTensor":
        *leading, rows, columns = source.shape
        return cls(source.name, (*leading, columns, rows), source)

    def transposed_matrices(self) -> list[Tensor]:
        return self.source.split(self.shape[0])  # which keeps the source's scheme

    def stored_arrays(self) -> Iterable[StoredArray]:
        return self.source.stored_arrays()

    def read_floats(self, rows: Rows) -> tuple[DType, Bytes]:
        dtype, data = self.source.read_floats(slice(None))
        swapped = _elements(dtype, data).reshape(self.source.shape).swapaxes(-1, -2)
        return dtype, np.ascontiguousarray(swapped.reshape(-1, self.shape[-1])[rows]).view(np.uint8)


@dataclass(frozen=True, eq=False)
class DerivedTensor(Tensor):
    """A small tensor that is computed from the values of others, anew at each read."""

    sources: tuple[Tensor, ...]
    compute: Callable[..., NDArray[np.float32]]

    def stored_arrays(self) -> Iterable[StoredArray]:
        return [array for source in self.sources for array in source.stored_arrays()]

    def read_floats(self, rows: Rows) -> tuple[DType, Bytes]:
        values = self.compute(*(source.to_float32() for source in self.sources))
        return "f32", np.ascontiguousarray(values.reshape(-1, self.shape[-1])[rows]).view(np.uint8)


def _elements(dtype: DType, data: Bytes) -> NDArray[np.unsignedinteger]:
    return data.view("<u4" if dtype == "f32" else "<u2")


def widen(dtype: DType, data: Bytes) -> NDArray[np.float32]:
    if dtype == "bf16":
        # A bfloat16 is the upper half of the float32 with the same value.
        bits = data.view("<u2").astype(np.uint32)
        bits <<= 16
        return bits.view(np.float32)
    return data.view("<f2" if dtype == "f16" else "<f4").astype(np.float32)
