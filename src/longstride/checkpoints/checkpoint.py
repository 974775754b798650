"""A model's settings and named tensors, and how a folder in the transformers format provides them."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from longstride.checkpoints import layout
from longstride.checkpoints.adapter import Adapter
from longstride.checkpoints.config import Config
from longstride.checkpoints.model_file import Stamps
from longstride.checkpoints.quantized import present_tensors, read_method
from longstride.checkpoints.safetensors_file import SafetensorsFile
from longstride.checkpoints.tensor import Tensor
from longstride.errors import ModelError

# Each tensor is made only when it is asked for, so a fault in one that nobody reads is no error.
TensorSource = Mapping[str, Callable[[], Tensor]]
Turn = tuple[Literal["system", "user", "assistant"], str]


@dataclass(frozen=True, kw_only=True)
class Presets:
    """What a model was packaged with, beside its own files: in Ollama's store, its Modelfile."""

    system: str = ""  # for a chat that has no system prompt
    messages: Sequence[Turn] = ()  # that open every chat
    sampling: Mapping[str, Any] = field(default_factory=dict)  # keywords for SamplingParams
    stop_tokens: Sequence[int] = ()
    fallback_template: str | None = None  # in Jinja, for a model whose files have none
    has_foreign_template: bool = False  # one that only Ollama can render


class Checkpoint:
    """A model's settings and tensors, under transformers' names. `name` is the model as the user wrote it."""

    def __init__(
        self,
        name: str,
        folder: Path,
        config: Config,
        generation_config: Config,
        tensors: TensorSource,
        spare: Collection[str] = (),
        stamps: Sequence[Stamps] = (),
    ) -> None:
        self.name = name
        self.folder = folder
        self.opened = 0  # nanoseconds: just before `open_checkpoint` opened its files
        self.downloaded = False  # whether `open_checkpoint` had to fetch any of its weights
        self.adapter: Adapter | None = None  # the one that is applied unless a request names another
        self.config = config
        self.generation_config = generation_config
        self.presets = Presets()
        self._tensors = tensors
        self._spare = spare
        self.stamps = stamps  # equal for two openings only if they found the same files

    @property
    def tensor_names(self) -> list[str]:
        """The names of the tensors that a model must read. It may read or leave the spare ones."""
        return [name for name in self._tensors if name not in self._spare]

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def tensor(self, name: str, shape: tuple[int, ...] | None = None) -> Tensor:
        """Finds a tensor, and checks that it has `shape`. Native code must never meet an unchecked one."""
        if name not in self:
            raise ModelError(
                f"{self.name} has no tensor '{name}', which its config implies with shape {shape}."
            )
        tensor = self._tensors[name]()
        if shape is not None and tensor.shape != shape:
            raise ModelError(
                f"Tensor '{name}' of {self.name} has shape {tensor.shape}, but its config implies {shape}."
            )
        return tensor

    def require_unchanged(self) -> None:
        """Raises if any of its files has changed since it was opened, as what was read may mix two models."""
        for stamps in self.stamps:
            stamps.require_unchanged()
        if self.adapter:
            self.adapter.require_unchanged()

    def close(self) -> None:
        """Lets go of the files. Tensors already handed out stay valid, and keep their own file open."""
        self._tensors = {}


def read_config(folder: Path) -> Config:
    """Reads a folder's config, and refuses one that describes weights that cannot be read."""
    config = Config.read(folder / layout.CONFIG)
    read_method(config, folder)
    return config


def read_generation_config(folder: Path) -> Config:
    return Config.read_optional(folder / layout.GENERATION_CONFIG)


def open_folder(name: str, folder: Path) -> Checkpoint:
    """Opens a model in the transformers format. Only JSON and safetensors are read: nothing in it runs."""
    settings = Stamps(folder / file for file in (*layout.SETTINGS_FILES, layout.WEIGHTS_INDEX))
    weights = Stamps(folder / file for file in layout.weight_files(folder, _listing(folder)))
    generation_config = read_generation_config(folder)
    config = Config.read(folder / layout.CONFIG)
    tensors, spare = present_tensors(name, read_method(config, folder), _open_weights(folder))
    return Checkpoint(name, folder, config, generation_config, tensors, spare, [settings, weights])


def _open_weights(folder: Path) -> dict[str, SafetensorsFile]:
    """Opens a folder's weight files, and returns the file that holds each tensor."""
    listing = _listing(folder)
    names = layout.weight_files(folder, listing)
    files = {name: SafetensorsFile(folder / name) for name in names}
    if names == [layout.single_file(listing)]:
        return dict.fromkeys(files[names[0]].tensor_names, files[names[0]])
    shard_map = layout.read_shard_map(folder)
    for name, shard in shard_map.items():
        if name not in files[shard]:
            raise ModelError(
                f"{folder / shard} lacks tensor '{name}', which {layout.WEIGHTS_INDEX} places there. "
                "Download the model again."
            )
    return {name: files[shard] for name, shard in shard_map.items()}


def _listing(folder: Path) -> list[str]:
    return [path.name for path in folder.iterdir()]
