"""What the methods share: a quantised module's stored parts, and what a method does with them."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from longstride.checkpoints.config import Config
from longstride.checkpoints.model_file import StoredArray
from longstride.checkpoints.safetensors_file import SafetensorsFile
from longstride.checkpoints.tensor import Tensor, widen
from longstride.errors import ModelError

WORDS = ("I32", "U32")
INTEGERS = ("I32", "I64")
FLOATS = ("F16", "BF16", "F32")


class Module:
    """One quantised linear layer, stored as the tensors named `<name>.<part>`."""

    def __init__(self, model: str, name: str, file_of: Mapping[str, SafetensorsFile]) -> None:
        self.name = name
        self._model = model
        self._file_of = file_of

    def __contains__(self, part: str) -> bool:
        return f"{self.name}.{part}" in self._file_of

    def dtype(self, part: str) -> str:
        name = f"{self.name}.{part}"
        return self._file_of[name].dtype(name)

    def array(
        self, part: str, dtypes: Sequence[str], shape: tuple[int | None, ...] | None = None
    ) -> StoredArray:
        """Finds one part, and reads none of it. None in `shape` allows any size but 0."""
        if part not in self:
            raise self.damaged(f"has no tensor '{part}'")
        name = f"{self.name}.{part}"
        array = self._file_of[name].array(name, dtypes)
        if shape is not None and not (
            len(array.shape) == len(shape)
            and all(size and wanted in (size, None) for size, wanted in zip(array.shape, shape, strict=True))
        ):
            expected = str(shape).replace("None", "any")
            raise self.damaged(f"has '{part}' of shape {array.shape}, where {expected} is implied")
        return array

    def group_index(self, part: str, columns: int, groups: int) -> NDArray[np.integer]:
        index = self.array(part, INTEGERS, (columns,)).read()
        if index.min() < 0 or index.max() >= groups:
            raise self.damaged(f"has '{part}' from {index.min()} to {index.max()}, but {groups} groups")
        return index

    def even_groups(self, columns: int, group_size: int, groups: int) -> NDArray[np.integer]:
        """The group of each column, where they lie in order. A size of -1 is the whole row."""
        index = np.arange(columns, dtype=np.int32) // (columns if group_size == -1 else group_size)
        if index[-1] + 1 != groups:
            raise self.damaged(
                f"has scales for {groups} groups, but {columns} inputs and a group size of {group_size}"
            )
        return index

    def damaged(self, fault: str) -> ModelError:
        return ModelError(
            f"The quantised module '{self.name}' of {self._model} {fault}: the checkpoint is damaged, "
            "or does not match its quantisation config."
        )


class QuantMethod(Protocol):
    """A way of storing quantised modules, as a config's `quant_method` names it."""

    @property
    def parts(self) -> Sequence[str]:
        """What a module may store in place of `weight`."""

    def matrix(self, module: Module) -> Tensor:
        """The module's weights as (outputs, inputs). Checks the parts, but decodes none of the weights."""

    def check(self, modules: Sequence[Module]) -> None:
        """Raises for a fault that only shows across the model."""


def unsupported(settings: Config, what: str) -> ModelError:
    return ModelError(
        f"{settings.source}: the model is quantised with {what}, which is not supported. "
        "Use GPTQ, AWQ (GEMM), compressed-tensors' packed integers, FP8, MXFP4, GGUF, "
        "or the unquantised model."
    )


def read_group_size(settings: Config, key: str, default: int = 128) -> int:
    size = settings.integer(key, default, minimum=-1)
    if size == 0:
        raise unsupported(settings, "a group size of 0")
    return size


def has_overrides(settings: Config) -> bool:
    """Whether some modules have settings of their own. A pattern that starts with `-:` only excludes."""
    return any(not pattern.startswith("-:") for pattern in settings.section("dynamic"))


def as_float32(scales: NDArray[Any]) -> NDArray[np.float32]:
    """Widens floats as `Module.array` gives them."""
    if scales.dtype == np.uint16:
        return widen("bf16", np.ascontiguousarray(scales).view(np.uint8))
    return scales.astype(np.float32)


def words_for(count: int, bits: int) -> int:
    return -(-count * bits // 32)
