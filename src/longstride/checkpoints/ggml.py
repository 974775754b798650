"""Tensors in the types of GGUF files."""

import math
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from longstride._native import GROUP, Format, Scaling
from longstride.checkpoints.model_file import StoredArray
from longstride.checkpoints.scheme import Fields, InlineScaling, QuantScheme
from longstride.checkpoints.tensor import BlockType, Bytes, DType, FloatTensor, RowMajorTensor, Rows, Tensor
from longstride.errors import ModelError

_FLOATS: dict[Type, DType] = {Type.F32: "f32", Type.F16: "f16", Type.BF16: "bf16"}


class _Bits(NamedTuple):
    """Some bits of each of a block's codes or inner scales, from byte `start` on.

    The first `run` numbers have the low bits of as many bytes, the next `run` the bits above those, and so
    on. When the bytes are full, the next run of bytes follows.
    """

    width: int
    start: int
    run: int = 1

    def positions(self, count: int) -> NDArray[np.int32]:
        run, byte = np.divmod(np.arange(count, dtype=np.int32), self.run)
        filled, bit = np.divmod(run * self.width, 8)
        positions: NDArray[np.int32] = 8 * (self.start + filled * self.run + byte) + bit
        return positions


@dataclass(frozen=True)
class _Block:
    """Where a type's block keeps the numbers of the kernels' layout. Parts go from the low bits up."""

    format: Format
    codes: tuple[_Bits, ...]
    scaling: Scaling
    halves_at: int = 0  # the byte at which the scaling's halves start
    scales: tuple[_Bits, ...] = ()  # the bytes of the scaling's words
    scale_shift: int = 0
    shift: int = 0  # centres signed codes on the kernels' level 0


# The types whose scheme the kernels hold. The others are decoded to floats and rounded again.
_BLOCKS = {
    Type.Q4_0: _Block(Format.q4, (_Bits(4, 2, 16),), Scaling.half),
    Type.Q4_1: _Block(Format.q4, (_Bits(4, 4, 16),), Scaling.half_minimum),
    Type.Q5_0: _Block(Format.q5, (_Bits(4, 6, 16), _Bits(1, 2)), Scaling.half),
    Type.Q5_1: _Block(Format.q5, (_Bits(4, 8, 16), _Bits(1, 4)), Scaling.half_minimum),
    Type.Q8_0: _Block(Format.q8, (_Bits(8, 2),), Scaling.half, shift=128),
    Type.Q2_K: _Block(Format.q2, (_Bits(2, 16, 32),), Scaling.two_level_nibbles, 80, (_Bits(8, 0),)),
    Type.Q3_K: _Block(
        Format.q3,
        (_Bits(2, 32, 32), _Bits(1, 0, 32)),
        Scaling.two_level_signed,
        halves_at=108,
        scales=(_Bits(4, 96, 8), _Bits(2, 104, 4)),
        scale_shift=-32,
    ),
    Type.Q4_K: _Block(Format.q4, (_Bits(4, 16, 32),), Scaling.two_level, 0, (_Bits(8, 4),)),
    Type.Q5_K: _Block(Format.q5, (_Bits(4, 48, 32), _Bits(1, 16, 32)), Scaling.two_level, 0, (_Bits(8, 4),)),
    Type.Q6_K: _Block(
        Format.q6, (_Bits(4, 0, 64), _Bits(2, 128, 32)), Scaling.two_level_signed, 208, (_Bits(8, 192),)
    ),
    Type.IQ4_NL: _Block(Format.iq4, (_Bits(4, 2, 16),), Scaling.half),
    Type.IQ4_XS: _Block(
        Format.iq4,
        (_Bits(4, 8, 16),),
        Scaling.two_level_groups,
        scales=(_Bits(4, 4), _Bits(2, 2)),
        scale_shift=-32,
    ),
    Type.MXFP4: _Block(Format.fp4, (_Bits(4, 1, 16),), Scaling.exponent, scales=(_Bits(8, 0),)),
}


def ggml_tensor(name: str, ggml_type: int, shape: tuple[int, ...], data: Bytes | StoredArray) -> Tensor:
    """Wraps a GGUF tensor of row-major `shape`."""
    try:
        kind = Type(ggml_type)
    except ValueError:
        raise _unsupported(name, f"number {ggml_type}") from None
    if not _can_decode(kind):
        raise _unsupported(name, kind.name)
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    if not shape or shape[-1] % weights or data.size != math.prod(shape) // weights * size:
        raise ModelError(
            f"Tensor '{name}' cannot have shape {shape} in {data.size} bytes of {kind.name}, whose blocks "
            f"hold {weights} weights in {size} bytes: the file is damaged."
        )
    if kind in _FLOATS:
        return FloatTensor(name, shape, data, _FLOATS[kind])
    return _BlockTensor(name, shape, data, kind)


@dataclass(frozen=True, eq=False)
class _BlockTensor(RowMajorTensor):
    kind: Type = Type.Q8_0

    def read_floats(self, rows: Rows) -> tuple[DType, Bytes]:
        data = self.read_bytes(rows)
        if data.size == 0:
            return "f32", np.empty((len(data), 4 * self.shape[-1]), np.uint8)
        with np.errstate(all="ignore"):  # whoever uses the values reports those that are not finite
            values = gguf.dequantize(data, self.kind)
        return "f32", values.view(np.uint8)

    @property
    def scheme(self) -> QuantScheme | None:
        return _scheme(self.kind, self.shape[-1]) if self.kind in _BLOCKS else None

    @property
    def block_type(self) -> BlockType:
        weights, size = gguf.GGML_QUANT_SIZES[self.kind]
        return BlockType(self.kind.name, 8 * size / weights)

    def read_quantized(self, rows: Rows) -> tuple[Bytes, Bytes]:
        return self.read_bytes(rows), np.empty(0, np.uint8)  # the scaling is inline


@cache
def _scheme(kind: Type, columns: int) -> QuantScheme:
    block, (weights, size) = _BLOCKS[kind], gguf.GGML_QUANT_SIZES[kind]
    scaling, span = block.scaling, block.scaling.span or 1
    starts = 8 * size * np.arange(columns // weights, dtype=np.int32)[:, None]

    def fields(parts: tuple[_Bits, ...], count: int) -> Fields:
        return tuple((part.width, (starts + part.positions(count)).ravel()) for part in parts)

    halves = (starts + 8 * block.halves_at + 16 * np.arange(scaling.halves, dtype=np.int32)).ravel()
    scales = fields(block.scales, 4 * scaling.words * weights // (span * GROUP))
    inline = InlineScaling(halves, scales, block.scale_shift)
    return QuantScheme(block.format, scaling, span, fields(block.codes, weights), block.shift, None, inline)


@cache
def _can_decode(kind: Type) -> bool:
    if kind in _FLOATS or kind in _BLOCKS:
        return True
    try:
        gguf.dequantize(np.zeros(gguf.GGML_QUANT_SIZES[kind][1], np.uint8), kind)
    except (KeyError, NotImplementedError):
        return False
    return True


def _unsupported(name: str, kind: str) -> ModelError:
    return ModelError(
        f"Tensor '{name}' has the GGUF type {kind}, which cannot be decoded. "
        "Use another quantisation of the model, such as Q4_K_M or Q8_0."
    )
