"""One safetensors file, validated and mapped into memory."""

import json
import mmap
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from longstride.checkpoints.tensor import DType, FloatTensor
from longstride.errors import ModelError

_DTYPES: dict[str, DType] = {"F32": "f32", "F16": "f16", "BF16": "bf16"}
_LENGTH_BYTES = 8
_LFS_POINTER_START = b"version https://git-lfs"


class SafetensorsFile:
    """The file is unmapped once this object and all of its tensors are gone."""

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
        if entry["dtype"] not in _DTYPES:
            raise ModelError(
                f"Tensor '{name}' in {self.path} has type {entry['dtype']}. "
                f"Use a checkpoint whose weights are one of {', '.join(_DTYPES)}."
            )
        start, end = (self._data_start + offset for offset in entry["data_offsets"])
        data = np.frombuffer(self._mapping, np.uint8)[start:end]
        return FloatTensor(name, tuple(entry["shape"]), data, self._mapping, start, _DTYPES[entry["dtype"]])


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
