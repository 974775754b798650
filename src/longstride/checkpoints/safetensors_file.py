"""One safetensors file, validated and open for reading."""

import json
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from longstride.checkpoints.model_file import ModelFile, StoredArray
from longstride.checkpoints.tensor import DType, FloatTensor
from longstride.errors import ModelError

_DTYPES: dict[str, DType] = {"F32": "f32", "F16": "f16", "BF16": "bf16"}
_NUMPY_TYPES = {
    "F32": "<f4",
    "F16": "<f2",
    "BF16": "<u2",
    "F8_E4M3": "u1",
    "F8_E5M2": "u1",
    "F8_E8M0": "u1",
    "U8": "u1",
    "I8": "i1",
    "I32": "<i4",
    "U32": "<u4",
    "I64": "<i8",
}
_LENGTH_BYTES = 8
_LFS_POINTER_START = b"version https://git-lfs"


class SafetensorsFile:
    """A safetensors file, which is closed once this object and all of its tensors are gone."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = _open(path)
        self._data_start = _LENGTH_BYTES + int.from_bytes(self._file[:_LENGTH_BYTES], "little")
        self._entries = json.loads(self._file[_LENGTH_BYTES : self._data_start])
        self._entries.pop("__metadata__", None)

    @property
    def tensor_names(self) -> list[str]:
        return list(self._entries)

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def dtype(self, name: str) -> str:
        return str(self._entries[name]["dtype"])

    def tensor(self, name: str) -> FloatTensor:
        entry = self._entries[name]
        if entry["dtype"] in ("I32", "I64") and len(entry["shape"]) == 1:  # token ids, which floats hold
            return FloatTensor.of(name, self.array(name, ("I32", "I64")).read())
        if entry["dtype"] not in _DTYPES:
            raise ModelError(
                f"Tensor '{name}' in {self.path} has type {entry['dtype']}. "
                f"Use a checkpoint whose weights are one of {', '.join(_DTYPES)}."
            )
        shape, (start, end) = tuple(entry["shape"]), entry["data_offsets"]
        rows = math.prod(shape[:-1])
        data = StoredArray(
            self._file, self._data_start + start, (rows, (end - start) // (rows or 1)), np.uint8
        )
        return FloatTensor(name, shape, data, _DTYPES[entry["dtype"]])

    def array(self, name: str, dtypes: Sequence[str]) -> StoredArray:
        """Finds a tensor whose type is one of `dtypes`. Floats that NumPy lacks come as their bits."""
        entry = self._entries[name]
        if entry["dtype"] not in dtypes:
            raise ModelError(
                f"Tensor '{name}' in {self.path} has type {entry['dtype']}, not {' or '.join(dtypes)}."
            )
        start = self._data_start + entry["data_offsets"][0]
        return StoredArray(self._file, start, tuple(entry["shape"]), _NUMPY_TYPES[entry["dtype"]])


def _open(path: Path) -> ModelFile:
    try:
        file = ModelFile(path)
        if file[: len(_LFS_POINTER_START)] == _LFS_POINTER_START:
            raise ModelError(
                f"{path} is a git-lfs pointer, not the weights. Run `git lfs pull` in its folder."
            )
        # Opening checks that shapes match offsets and that the tensors tile the file exactly.
        # The library's own getters read through a mapping, and have no bfloat16 for NumPy.
        with safe_open(path, framework="numpy"):
            return file
    except SafetensorError as error:
        raise ModelError(f"{path} is truncated or damaged ({error}). Download it again.") from error
    except FileNotFoundError as error:
        raise ModelError(f"{path} is missing. Download the model again.") from error
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror or error}.") from error
    except MemoryError as error:
        raise ModelError(f"Cannot map {path} into memory. Raise the limit set by `ulimit -v`.") from error
