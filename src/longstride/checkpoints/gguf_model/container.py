"""A GGUF model's files, validated and open for reading: metadata and tensors under GGUF's own names."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from longstride.checkpoints.config import Config
from longstride.checkpoints.gguf_model import naming
from longstride.checkpoints.gguf_model.header import Extent, read_header
from longstride.checkpoints.model_file import ModelFile, Stamps, StoredArray
from longstride.checkpoints.tensor import Tensor
from longstride.errors import ModelError


class Container:
    """A model's files, opened by any one of them. They are closed with it and its tensors."""

    def __init__(self, path: Path) -> None:
        self.tensors: dict[str, Callable[[], Tensor]] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        # Parts are found by name, without following links: in the Hugging Face cache each is a link.
        first, *others = [path.with_name(name) for name in naming.shards(path.name)]
        self.stamps = Stamps([first, *others])
        self.metadata = self._add_part(first, 0, 1 + len(others))
        for index, part in enumerate(others, 1):
            self._add_part(part, index, 1 + len(others))
        expected = self.metadata.integer("split.tensors.count", len(self.tensors), minimum=0)
        if expected != len(self.tensors):
            raise ModelError(
                f"The parts of {first} hold {len(self.tensors)} tensors, not {expected}. Download them again."
            )

    def _add_part(self, path: Path, index: int, count: int) -> Config:
        file = _open(path)
        header = read_header(file, str(path))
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
            self.tensors[name] = partial(_tensor, name, extent, file)
            self.shapes[name] = extent.shape
        return metadata


def _tensor(name: str, extent: Extent, file: ModelFile) -> Tensor:
    from longstride.checkpoints.ggml import ggml_tensor  # slow to import, and only GGUF has a use for it

    rows = math.prod(extent.shape[:-1])
    data = StoredArray(file, extent.start, (rows, extent.size // rows), np.uint8)
    return ggml_tensor(name, extent.ggml_type, extent.shape, data)


def _open(path: Path) -> ModelFile:
    try:
        file = ModelFile(path)
    except FileNotFoundError as error:
        raise ModelError(f"{path} is missing. Put all of the model's parts in one folder.") from error
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror or error}.") from error
    if file[:32].startswith(b"version https://git-lfs"):
        raise ModelError(f"{path} is a git-lfs pointer. Run `git lfs pull` in its folder.")
    if len(file) == 0:
        raise ModelError(f"{path} is empty. Download it again.")
    return file
