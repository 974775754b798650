"""A tensor as its checkpoint stores it."""

import math
import mmap
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

DType = Literal["f32", "f16", "bf16"]


@dataclass(frozen=True, eq=False)
class Tensor:
    """`data` is the little-endian, row-major bytes: read-only, and possibly unaligned.

    Where it is a view of a file, it starts at `offset` in `mapping` and keeps that mapping alive.
    """

    name: str
    dtype: DType
    shape: tuple[int, ...]
    data: NDArray[np.uint8] = field(repr=False)
    mapping: mmap.mmap | None = field(default=None, repr=False)
    offset: int = field(default=0, repr=False)

    def to_float32(self) -> NDArray[np.float32]:
        """An exact copy, aligned and writable."""
        if self.dtype == "bf16":
            # A bfloat16 is the upper half of the float32 with the same value.
            bits = self.data.view("<u2").astype(np.uint32)
            bits <<= 16
            return bits.view(np.float32).reshape(self.shape)
        stored = self.data.view("<f2" if self.dtype == "f16" else "<f4")
        return stored.astype(np.float32).reshape(self.shape)

    def rows(self, chosen: slice | NDArray[np.intp]) -> "Tensor":
        """A matrix of some rows, counted through every dimension but the last. A slice copies nothing."""
        table = self.data.reshape(math.prod(self.shape[:-1]), -1)
        data = table[chosen]
        part = Tensor(self.name, self.dtype, (len(data), self.shape[-1]), data.reshape(-1))
        if isinstance(chosen, slice) and chosen.step is None:
            start = chosen.indices(len(table))[0]
            return replace(part, mapping=self.mapping, offset=self.offset + start * table.shape[1])
        return part

    def same_bytes(self, other: "Tensor") -> bool:
        block = 1 << 22  # comparing whole would take as much memory again
        return self.data.size == other.data.size and all(
            np.array_equal(self.data[at : at + block], other.data[at : at + block])
            for at in range(0, self.data.size, block)
        )

    def release(self) -> None:
        """Drops the tensor's pages from resident memory. `data` stays valid: a read brings them back."""
        if self.mapping is None or self.data.size == 0:
            return
        start = self.offset - self.offset % mmap.PAGESIZE
        with suppress(OSError):  # only advice, which the system refuses for locked pages
            self.mapping.madvise(mmap.MADV_DONTNEED, start, self.offset + self.data.size - start)
