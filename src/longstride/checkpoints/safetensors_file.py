"""One safetensors file, validated and mapped into memory."""

import json
import mmap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from longstride.checkpoints.tensor import DType, FloatTensor, release_pages
from longstride.errors import ModelError

_DTYPES: dict[str, DType] = {"F32": "f32", "F16": "f16", "BF16": "bf16"}
_NUMPY_TYPES = {
    "F32": "<f4",
    "F16": "<f2",
    "BF16": "<u2",
    "I8": "i1",
    "I32": "<i4",
    "U32": "<u4",
    "I64": "<i8",
}
_LENGTH_BYTES = 8
_LFS_POINTER_START = b"version https://git-lfs"


class SafetensorsFile:
    """A mapped safetensors file, which is unmapped once this object and all of its tensors are gone."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._mapping = _validate_and_map(path)
        self._data_start = _LENGTH_BYTES + int.from_bytes(self._mapping[:_LENGTH_BYTES], "little")
        self._entries = json.loads(self._mapping[_LENGTH_BYTES : self._data_start])
        self._entries.pop("__metadata__", None)

    @property
    def tensor_names(self) -> list[str]:
        return list(self._entries)

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def tensor(self, name: str) -> FloatTensor:
        entry = self._entries[name]
        if entry["dtype"] in ("I32", "I64") and len(entry["shape"]) == 1:  # token ids, which floats hold
            return FloatTensor.of(name, self.array(name, ("I32", "I64")))
        if entry["dtype"] not in _DTYPES:
            raise ModelError(
                f"Tensor '{name}' in {self.path} has type {entry['dtype']}. "
                f"Use a checkpoint whose weights are one of {', '.join(_DTYPES)}."
            )
        start, data = self._locate(name)
        return FloatTensor(name, tuple(entry["shape"]), data, self._mapping, start, _DTYPES[entry["dtype"]])

    def array(self, name: str, dtypes: Sequence[str]) -> NDArray[Any]:
        """A view of a tensor whose type is one of `dtypes`. bfloat16, which NumPy lacks, comes as uint16."""
        entry = self._entries[name]
        if entry["dtype"] not in dtypes:
            raise ModelError(
                f"Tensor '{name}' in {self.path} has type {entry['dtype']}, not {' or '.join(dtypes)}."
            )
        return self._locate(name)[1].view(_NUMPY_TYPES[entry["dtype"]]).reshape(entry["shape"])

    def release(self, name: str) -> None:
        start, data = self._locate(name)
        release_pages(self._mapping, start, data.size)

    def _locate(self, name: str) -> tuple[int, NDArray[np.uint8]]:
        start, end = (self._data_start + offset for offset in self._entries[name]["data_offsets"])
        return start, np.frombuffer(self._mapping, np.uint8)[start:end]


def _validate_and_map(path: Path) -> mmap.mmap:
    try:
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER_START)) == _LFS_POINTER_START:
                raise ModelError(
                    f"{path} is a git-lfs pointer, not the weights. Run `git lfs pull` in its folder."
                )
            # Opening checks that shapes match offsets and that the tensors tile the file exactly.
            # The library's own getters copy, and have no bfloat16 for NumPy.
            with safe_open(path, framework="numpy"):
                pass
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except SafetensorError as error:
        raise ModelError(f"{path} is truncated or damaged ({error}). Download it again.") from error
    except FileNotFoundError as error:
        raise ModelError(f"{path} is missing. Download the model again.") from error
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror or error}.") from error
    except MemoryError as error:
        raise ModelError(f"Cannot map {path} into memory. Raise the limit set by `ulimit -v`.") from error
