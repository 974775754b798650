"""Tensors in the types of GGUF files."""

import math
from dataclasses import dataclass
from functools import cache

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from longstride._native import GROUP, Format, Scaling
from longstride.checkpoints.model_file import StoredArray
from longstride.checkpoints.scheme import QuantScheme
from longstride.checkpoints.tensor import Bytes, DType, FloatTensor, RowMajorTensor, Rows, Tensor
from longstride.errors import ModelError

_FLOATS: dict[Type, DType] = {Type.F32: "f32", Type.F16: "f16", Type.BF16: "bf16"}


@dataclass(frozen=True)
class _Block:
    """A type's block of weights: its scaling, then each code's fifth bit if it has one, then the rest.

    Q6_K alone has its low nibbles first, then its pairs of high bits, its 16 signed scales and their unit.
    """

    bits: int
    format: Format
    scaling: Scaling
    scaling_bytes: int
    shift: int = 0  # symmetric codes are centred on the kernels' level 0


# The types whose scheme the kernels hold. The others are decoded to floats and rounded again.
_BLOCKS = {
    Type.Q4_0: _Block(4, Format.q4, Scaling.half, 2),
    Type.Q4_1: _Block(4, Format.q4, Scaling.half_minimum, 4),
    Type.Q4_K: _Block(4, Format.q4, Scaling.two_level, 16),
    Type.Q5_0: _Block(5, Format.q8, Scaling.half, 2, shift=128 - 16),
    Type.Q5_1: _Block(5, Format.q8, Scaling.half_minimum, 4),
    Type.Q5_K: _Block(5, Format.q5, Scaling.two_level, 16),
    Type.Q6_K: _Block(6, Format.q6, Scaling.two_level_signed, 18),
    Type.Q8_0: _Block(8, Format.q8, Scaling.half, 2, shift=128),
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

    def read_quantized(self, rows: Rows) -> tuple[Bytes, Bytes]:
        data, size = self.read_bytes(rows), _BLOCKS[self.kind].scaling_bytes
        blocks = data.reshape(len(data), -1, gguf.GGML_QUANT_SIZES[self.kind][1])
        if self.kind is Type.Q6_K:
            return data, np.concatenate([blocks[..., -2:], blocks[..., -size:-2]], axis=2).reshape(
                len(data), -1
            )
        # As one element each, the scalings are copied several times faster than as bytes.
        return data, np.ascontiguousarray(blocks[..., :size].view(f"V{size}")[..., 0]).view(np.uint8)


@cache
def _scheme(kind: Type, columns: int) -> QuantScheme:
    block, (weights, size) = _BLOCKS[kind], gguf.GGML_QUANT_SIZES[kind]
    number, i = np.divmod(np.arange(columns, dtype=np.int32), weights)
    start = 8 * (number * size + block.scaling_bytes)
    # A run of bytes holds as many weights in its low nibbles, and the next ones in its high nibbles.
    run = min(GROUP, weights // 2)
    nibbles = 8 * (i // (2 * run) * run + i % run) + 4 * (i // run % 2)
    if block.bits == 8:
        fields = [(8, start + 8 * i)]
    elif block.bits == 6:
        # Each 128 weights have 64 bytes of nibbles, low ones first, and 32 bytes of pairs of bits.
        start, (half, j) = 8 * number * size, np.divmod(i, 128)
        low, high = 8 * (64 * half + j % 64) + 4 * (j // 64), 8 * (128 + 32 * half + j % 32) + 2 * (j // 32)
        fields = [(4, start + low), (2, start + high)]
    elif block.bits == 4:
        fields = [(4, start + nibbles)]
    else:
        fifth_bits = i if weights == GROUP else 8 * (i % GROUP) + i // GROUP
        fields = [(4, start + weights + nibbles), (1, start + fifth_bits)]
    return QuantScheme(block.format, block.scaling, weights // GROUP, tuple(fields), block.shift)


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
