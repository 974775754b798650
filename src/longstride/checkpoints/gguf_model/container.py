"""A GGUF model's files, validated and mapped into memory: metadata and tensors under GGUF's own names."""

import mmap
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from longstride.checkpoints.config import Config
from longstride.checkpoints.gguf_model import naming
from longstride.checkpoints.gguf_model.header import Extent, read_header
from longstride.checkpoints.tensor import Tensor
from longstride.errors import ModelError


class Container:
    """A model's mapped files, opened by any one of them. They are unmapped with it and its tensors."""

    def __init__(self, path: Path) -> None:
        self.tensors: dict[str, Callable[[], Tensor]] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        # Parts are found by name, without following links: in the Hugging Face cache each is a link.
        first, *others = [path.with_name(name) for name in naming.shards(path.name)]
        self.metadata = self._add_part(first, 0, 1 + len(others))
        for index, part in enumerate(others, 1):
            self._add_part(part, index, 1 + len(others))
        expected = self.metadata.integer("split.tensors.count", len(self.tensors), minimum=0)
        if expected != len(self.tensors):
            raise ModelError(
                f"The parts of {first} hold {len(self.tensors)} tensors, not {expected}. Download them again."
            )

    def _add_part(self, path: Path, index: int, count: int) -> Config:
        mapping = _map(path)
        header = read_header(mapping, str(path))
        metadata = Config(header.metadata, str(path))
        its_index = metadata.integer("split.no", 0, minimum=0)
        its_count = metadata.integer("split.count", 1, minimum=0) or 1  # merging parts leaves 0
        if (its_index, its_count) != (index, count):
            raise ModelError(
                f"{path} is part {its_index + 1} of {its_count}, but its name says otherwise. Keep a model's "
                f"parts in one folder, with names that end like -{its_index + 1:05}-of-{its_count:05}.gguf."
            )
        for name, extent in header.tensors.items():
            if name in self.tensors:
                raise ModelError(f"{path} repeats tensor {name!r:.80} of an earlier part. Download it again.")
            self.tensors[name] = partial(_tensor, name, extent, mapping)
            self.shapes[name] = extent.shape
        return metadata


def _tensor(name: str, extent: Extent, mapping: mmap.mmap) -> Tensor:
    from longstride.checkpoints.ggml import ggml_tensor  # slow to import, and only GGUF has a use for it

    data = np.frombuffer(mapping, np.uint8, extent.size, extent.start)
    return ggml_tensor(name, extent.ggml_type, extent.shape, data, mapping, extent.start)


def _map(path: Path) -> mmap.mmap:
    try:
        with path.open("rb") as file:
            start = file.read(32)
            if start.startswith(b"version https://git-lfs"):
                raise ModelError(f"{path} is a git-lfs pointer. Run `git lfs pull` in its folder.")
            if not start:
                raise ModelError(f"{path} is empty. Download it again.")
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except FileNotFoundError as error:
        raise ModelError(f"{path} is missing. Put all of the model's parts in one folder.") from error
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror or error}.") from error
