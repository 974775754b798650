"""A matrix of scale * (code - zero), with a scale and a zero for each row and group of columns."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from longstride._native import GROUP, Scaling
from longstride.checkpoints.model_file import StoredArray
from longstride.checkpoints.quantized.module import as_float32
from longstride.checkpoints.scheme import QuantScheme, centring_shift, format_for
from longstride.checkpoints.tensor import Bytes, DType, Rows, Tensor

Words: TypeAlias = NDArray[np.uint32]
Indices: TypeAlias = NDArray[np.intp]

_WORD_BITS = 32


@dataclass(frozen=True, eq=False)
class IntegerMatrix(Tensor):
    arrays: Sequence[StoredArray]  # those that the functions below read
    bits: int
    codes: Callable[[Indices], Words]  # of some rows: [row][word], each row a stream of bits from the lowest
    zeros: Callable[[Indices], Bytes] | None  # [row][group]; None if all are the middle code
    scales: Callable[[Indices], NDArray[Any]]  # [row][group], as `SafetensorsFile.array` gives floats
    group_of: NDArray[np.integer]  # for each column

    def stored_arrays(self) -> Iterable[StoredArray]:
        return self.arrays

    def read_floats(self, rows: Rows) -> tuple[DType, Bytes]:
        chosen = np.arange(self.row_count)[rows]
        values = self.levels(chosen).astype(np.float32, order="C")
        with np.errstate(all="ignore"):  # whoever uses the values reports those that are not finite
            values *= as_float32(self.scales(chosen))[:, self.group_of]
        return "f32", values.view(np.uint8)

    def levels(self, rows: Indices) -> NDArray[np.int16]:
        """The signed levels of some rows: their codes less their zeros."""
        codes = unpack(self.codes(rows), self.bits, np.arange(self.shape[1])).astype(np.int16)
        codes -= self.zeros(rows)[:, self.group_of] if self.zeros else 1 << (self.bits - 1)
        return codes

    @property
    def scheme(self) -> QuantScheme | None:
        return self._scheme

    def read_quantized(self, rows: Rows) -> tuple[Bytes, Bytes]:
        chosen, groups = np.arange(self.row_count)[rows], self._spans.groups
        scales = self.scales(chosen)
        numbers = [scales if scales.dtype == np.float16 else as_float32(scales)]
        if self.zeros:
            numbers.append(self.zeros(chosen) + np.uint8(centring_shift(self.bits)))
        scaling = np.empty((len(chosen), len(groups), len(numbers)), "<f2" if self._fits_halves else "<f4")
        for at, values in enumerate(numbers):
            scaling[..., at] = values[:, groups]
        codes = np.ascontiguousarray(self.codes(chosen))
        return codes.view(np.uint8), scaling.reshape(len(chosen), -1).view(np.uint8)

    @cached_property
    def _scheme(self) -> QuantScheme | None:
        order = self._spans.order
        if order is not None and len(order) > 2 * self.shape[1]:
            return None  # groups so small that their padding would take more memory than q8
        first_bits = self.bits * (
            np.arange(self.shape[1], dtype=np.int32) if order is None else order.clip(0)
        )
        # Codes that straddle words are read a bit at a time.
        width = 1 if _WORD_BITS % self.bits else self.bits
        fields = tuple((width, first_bits + bit) for bit in range(0, self.bits, width))
        if self.zeros:
            scaling = Scaling.half_zero if self._fits_halves else Scaling.single_zero
        else:
            scaling = Scaling.half if self._fits_halves else Scaling.single
        return QuantScheme(
            format_for(self.bits), scaling, self._spans.span, fields, centring_shift(self.bits), order
        )

    @cached_property
    def _spans(self) -> "_Spans":
        return _arrange(self.group_of.astype(np.int32).tobytes())

    @cached_property
    def _fits_halves(self) -> bool:
        scales = self.scales(np.arange(self.row_count))
        self.release()  # every matrix is asked for its scheme before any is packed
        if scales.dtype == np.float16:
            return True
        scales = as_float32(scales)
        with np.errstate(all="ignore"):
            return np.array_equal(scales.astype(np.float16), scales)


def unpack(words: Words, bits: int, fields: Indices) -> Bytes:
    """Extracts some fields of each row's stream of bits."""
    word, shift = np.divmod((fields * bits).astype(np.uint32), _WORD_BITS)
    values = words.take(word, axis=1) >> shift
    if len(straddling := np.flatnonzero(shift + bits > _WORD_BITS)):
        values[:, straddling] |= words.take(word[straddling] + 1, axis=1) << (_WORD_BITS - shift[straddling])
    return values.astype(np.uint8) & np.uint8((1 << bits) - 1)


def all_equal(words: Words, bits: int, count: int, value: int) -> bool:
    """Whether the first `count` fields of every row are `value`."""
    return bool((unpack(words[:1], bits, np.arange(count)) == value).all() and (words == words[0]).all())


@dataclass(frozen=True)
class _Spans:
    """The columns sorted by group, with each group but the last padded to whole groups of the kernels."""

    order: NDArray[np.int32] | None
    span: int
    groups: Indices  # the checkpoint's group for each span


@lru_cache(maxsize=16)  # the matrices of a layer mostly share their groups
def _arrange(group_bytes: bytes) -> _Spans:
    group_of = np.frombuffer(group_bytes, np.int32)
    groups, counts = np.unique(group_of, return_counts=True)
    sizes = -(-counts // GROUP)
    span = math.gcd(*sizes[:-1].tolist()) or int(sizes[0])
    padding = sizes * GROUP - counts
    places = np.arange(len(group_of)) + np.repeat(np.cumsum(padding) - padding, counts)
    order = np.full(places[-1] + 1, -1, np.int32)
    order[places] = np.argsort(group_of, kind="stable")
    in_order = np.array_equal(order, np.arange(len(group_of)))
    return _Spans(None if in_order else order, span, np.repeat(groups, -(-sizes // span)).astype(np.intp))
