"""Parses a GGUF header. Every size is checked against the file before anything is allocated for it."""

import math
import struct
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from longstride.checkpoints.model_file import ModelFile
from longstride.errors import ModelError

MAGIC = b"GGUF"
ARCHITECTURE = "general.architecture"

# A large file could back any count, so these bound the memory. Gemma 4 has 16 MB and 1.3 million values.
_MAX_BYTES = 128 << 20
_MAX_VALUES = 1 << 22
_MAX_ENTRIES = 1 << 16  # keys, and likewise tensors

_UINT32, _FLOAT32, _STRING, _ARRAY, _UINT64 = 4, 6, 8, 9, 10
_NUMBERS = {
    kind: struct.Struct(f"<{code}")
    for kind, code in zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True)
}


@dataclass(frozen=True)
class Extent:
    """A tensor's place in its file. `shape` is row-major, the reverse of the order stored."""

    ggml_type: int
    shape: tuple[int, ...]
    start: int
    size: int


@dataclass(frozen=True)
class Header:
    metadata: dict[str, object]
    tensors: dict[str, Extent]


def read_header(data: bytes | ModelFile, source: str) -> Header:
    """Parses the header of `data`, a whole file. The tensors returned lie inside it, and do not overlap."""
    reader = _Reader(data, source)
    tensor_count, key_count = reader.opening()
    metadata: dict[str, object] = {}
    for _ in range(key_count):
        key = reader.string()
        if key in metadata:
            raise reader.damaged(f"the key {key!r:.80} appears twice")
        metadata[key] = reader.value()
    entries = [reader.tensor_entry() for _ in range(tensor_count)]

    alignment = metadata.get("general.alignment", 32)
    if not isinstance(alignment, int) or alignment < 1 or alignment.bit_count() != 1:
        raise reader.damaged("its alignment is not a power of two")
    end = data_start = reader.position + -reader.position % alignment
    tensors: dict[str, Extent] = {}
    for offset, name, ggml_type, shape, size in sorted(entries):
        start = data_start + offset
        if name in tensors:
            raise reader.damaged(f"tensor {name!r:.80} appears twice")
        if start < end or offset % alignment:
            raise reader.damaged(f"tensor {name!r:.80} overlaps another or is misaligned")
        tensors[name], end = Extent(ggml_type, shape, start, size), start + size
    if tensors and end > len(data):
        raise reader.damaged(f"its tensors need {end:,} bytes, and it has {len(data):,}")
    return Header(metadata, tensors)


def peek_metadata(start: bytes) -> dict[str, object]:
    """Returns the entries that lie whole in a file's first bytes. The vocabulary usually comes last."""
    reader, metadata = _Reader(start, ""), {}
    with suppress(ModelError):
        for _ in range(reader.opening()[1]):
            key = reader.string()
            metadata[key] = reader.value()
    return metadata


class _Reader:
    def __init__(self, file: bytes | ModelFile, source: str) -> None:
        self.position = 0
        self._file = file
        self._data = b""  # as much of the file as has been read
        self._source = source
        self._end = min(len(file), _MAX_BYTES)
        self._values_left = _MAX_VALUES

    def damaged(self, fault: str) -> ModelError:
        return ModelError(f"{self._source} is truncated or damaged ({fault}). Download it again.")

    def opening(self) -> tuple[int, int]:
        """Reads the start of the header, and returns the numbers of tensors and of keys."""
        if self._take(len(MAGIC)) != MAGIC:
            raise ModelError(f"{self._source} is not a GGUF file: it does not start with GGUF.")
        version = self._number(_UINT32)
        if version in (2 << 24, 3 << 24):
            raise ModelError(f"{self._source} is big-endian GGUF. Use a little-endian file.")
        if version not in (2, 3):
            raise ModelError(f"{self._source} is GGUF version {version}. Longstride reads versions 2 and 3.")
        tensors, keys = self._number(_UINT64), self._number(_UINT64)
        if max(tensors, keys) > _MAX_ENTRIES:
            raise self.damaged(f"it claims {tensors:,} tensors and {keys:,} keys")
        return tensors, keys

    def string(self) -> str:
        return self._take(self._number(_UINT64)).decode(errors="replace")

    def value(self) -> object:
        kind = self._number(_UINT32)
        if kind == _STRING:
            return self.string()
        if kind == _ARRAY:
            return self._array()
        number = self._number(kind)
        # The shortest decimal that rounds to it is what the source's config said: 0.6, not 0.60000002.
        return float(str(np.float32(number))) if kind == _FLOAT32 else number

    def tensor_entry(self) -> tuple[int, str, int, tuple[int, ...], int]:
        """Reads one tensor's offset, name, type, shape and size in bytes."""
        from gguf.constants import GGML_QUANT_SIZES  # slow to import, and other formats have no use for it

        name, rank = self.string(), self._number(_UINT32)
        if not 1 <= rank <= 4:
            raise self.damaged(f"tensor {name!r:.80} claims {rank:,} dimensions")
        shape = tuple(reversed([self._number(_UINT64) for _ in range(rank)]))
        ggml_type, offset = self._number(_UINT32), self._number(_UINT64)
        if ggml_type not in GGML_QUANT_SIZES:
            raise ModelError(
                f"Tensor {name!r:.80} in {self._source} has GGML type {ggml_type}, which is not supported. "
                "Use another quantisation, such as Q4_K_M or Q8_0."
            )
        block, block_bytes = GGML_QUANT_SIZES[ggml_type]
        if 0 in shape or shape[-1] % block:
            raise self.damaged(f"tensor {name!r:.80} cannot have shape {shape} in its type")
        return offset, name, ggml_type, shape, math.prod(shape) // block * block_bytes

    def _array(self) -> list[Any]:
        kind, count = self._number(_UINT32), self._number(_UINT64)
        self._values_left -= count
        if self._values_left < 0:
            raise self.damaged(f"an array claims {count:,} values, and a header may hold {_MAX_VALUES:,}")
        if kind == _STRING:
            return self._strings(count)
        layout = self._layout(kind)
        values: list[Any] = np.frombuffer(self._take(count * layout.size), layout.format).tolist()
        return values

    def _strings(self, count: int) -> list[str]:
        """Reads many strings in one loop: a vocabulary and its merges take most of a header's time."""
        data, end, length_at = self._data, self.position, _NUMBERS[_UINT64].unpack_from
        strings = []
        for _ in range(count):
            start = end + 8
            if start > len(data):
                data = self._read_to(start)
            if (end := start + length_at(data, end)[0]) > len(data):
                data = self._read_to(end)
            strings.append(data[start:end].decode(errors="replace"))
        self.position = end
        return strings

    def _number(self, kind: int) -> Any:
        layout = self._layout(kind)
        return layout.unpack(self._take(layout.size))[0]

    def _layout(self, kind: int) -> struct.Struct:
        if kind not in _NUMBERS:
            raise self.damaged(f"a value has the impossible type {kind}")
        return _NUMBERS[kind]

    def _take(self, size: int) -> bytes:
        start, self.position = self.position, self.position + size
        return self._read_to(self.position)[start : self.position]

    def _read_to(self, end: int) -> bytes:
        """Returns at least the file's first `end` bytes. It reads ahead: a header has no stated size."""
        if end > self._end:
            raise self._overrun()
        if end > len(self._data):
            self._data += self._file[len(self._data) : min(2 * end, self._end)]
        return self._data

    def _overrun(self) -> ModelError:
        bound = "the end of the file" if self._end == len(self._file) else f"{_MAX_BYTES >> 20} MiB"
        return self.damaged(f"its header runs past {bound}")
