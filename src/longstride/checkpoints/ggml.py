"""Tensors in the types of GGUF files."""

import math
import mmap
from dataclasses import dataclass
from functools import cache

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from longstride._native import GROUP, Scaling
from longstride.checkpoints.scheme import QuantScheme, format_for
from longstride.checkpoints.tensor import Bytes, DType, FloatTensor, RowMajorTensor, Rows, Tensor
from longstride.errors import ModelError

_FLOATS: dict[Type, DType] = {Type.F32: "f32", Type.F16: "f16", Type.BF16: "bf16"}
_CACHED_BLOCKS = 500  # decoded at a time, which keeps the temporaries in the processor's cache


@dataclass(frozen=True)
class _Block:
    """A type's block of weights: its scaling, then each code's fifth bit if it has one, then the rest."""

    bits: int
    scaling: Scaling
    scaling_bytes: int
    shift: int = 0  # symmetric codes are centred on the kernels' level 0


# The types whose scheme the kernels hold. The others have groups of 16, or levels that are not evenly spaced.
_BLOCKS = {
    Type.Q4_0: _Block(4, Scaling.half, 2),
    Type.Q4_1: _Block(4, Scaling.half_minimum, 4),
    Type.Q4_K: _Block(4, Scaling.two_level, 16),
    Type.Q5_0: _Block(5, Scaling.half, 2, shift=128 - 16),
    Type.Q5_1: _Block(5, Scaling.half_minimum, 4),
    Type.Q5_K: _Block(5, Scaling.two_level, 16),
    Type.Q8_0: _Block(8, Scaling.half, 2, shift=128),
}


def ggml_tensor(
    name: str,
    ggml_type: int,
    shape: tuple[int, ...],
    data: Bytes,
    mapping: mmap.mmap | None = None,
    offset: int = 0,
) -> Tensor:
    """Wraps a GGUF tensor of row-major `shape`. `data` starts at `offset` in `mapping`, if there is one."""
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
        return FloatTensor(name, shape, data, mapping, offset, _FLOATS[kind])
    return _BlockTensor(name, shape, data, mapping, offset, kind)


@dataclass(frozen=True, eq=False)
class _BlockTensor(RowMajorTensor):
    kind: Type = Type.Q8_0

    def read_floats(self, rows: Rows) -> tuple[DType, Bytes]:
        data = self.read_bytes(rows)
        if data.size == 0:
            return "f32", np.empty((len(data), 4 * self.shape[-1]), np.uint8)
        with np.errstate(all="ignore"):  # whoever uses the values reports those that are not finite
            values = _decode_q6_k(data) if self.kind is Type.Q6_K else gguf.dequantize(data, self.kind)
        return "f32", values.view(np.uint8)

    @property
    def scheme(self) -> QuantScheme | None:
        return _scheme(self.kind, self.shape[-1]) if self.kind in _BLOCKS else None

    def read_quantized(self, rows: Rows) -> tuple[Bytes, Bytes]:
        data, size = self.read_bytes(rows), _BLOCKS[self.kind].scaling_bytes
        blocks = data.reshape(len(data), -1, gguf.GGML_QUANT_SIZES[self.kind][1])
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
    elif block.bits == 4:
        fields = [(4, start + nibbles)]
    else:
        fifth_bits = i if weights == GROUP else 8 * (i % GROUP) + i // GROUP
        fields = [(4, start + weights + nibbles), (1, start + fifth_bits)]
    return QuantScheme(format_for(block.bits), block.scaling, weights // GROUP, tuple(fields), block.shift)


def _decode_q6_k(data: Bytes) -> NDArray[np.float32]:
    """Decodes Q6_K, which nearly every quantised file has, several times sooner than the gguf package.

    A block is 128 bytes of low nibbles, 64 of high pairs of bits, 16 signed scales, and their unit.
    """
    each_byte = np.uint64(0x0101010101010101)
    all_blocks = data.reshape(-1, 210)
    values = np.empty((len(all_blocks), 16, 16), np.float32)
    for at in range(0, len(all_blocks), _CACHED_BLOCKS):
        blocks, out = all_blocks[at : at + _CACHED_BLOCKS], values[at : at + _CACHED_BLOCKS]
        # Blocks go last, so that each operation is one long loop: [half of the block][quarter][word][block].
        words = np.ascontiguousarray(blocks[:, :192].view("<u8").T)
        low, high = words[:16].reshape(2, 2, 4, -1), words[16:].reshape(2, 1, 4, -1)
        codes = np.concatenate([low, low >> 4], axis=1) & 15 * each_byte
        codes |= np.concatenate([high << 4, high << 2, high, high >> 2], axis=1) & 48 * each_byte
        out[:] = (np.ascontiguousarray(codes.reshape(32, -1).T).view(np.int8) - 32).reshape(-1, 16, 16)
        out *= (blocks[:, 208:].view("<f2").astype(np.float32) * blocks[:, 192:208].view(np.int8))[..., None]
    return values.reshape(len(data), -1)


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
