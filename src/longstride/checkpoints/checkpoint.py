"""Opens a model by folder or Hugging Face id. Only JSON and safetensors are read, so nothing in it runs."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from longstride.checkpoints import layout
from longstride.checkpoints.config import Config
from longstride.checkpoints.hub_cache import CachedRepository
from longstride.checkpoints.safetensors_file import SafetensorsFile
from longstride.checkpoints.tensor import Tensor
from longstride.errors import ModelError

_HUB_ID = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)


class Checkpoint:
    """A model's settings and its memory-mapped tensors. `name` is the model as the user wrote it."""

    def __init__(self, name: str, folder: Path, config: Config) -> None:
        self.name = name
        self.folder = folder
        self.config = config
        path = folder / layout.GENERATION_CONFIG
        self.generation_config = Config.read(path) if path.exists() else Config({}, str(path))
        self._file_of = _open_weights(folder)

    @property
    def tensor_names(self) -> list[str]:
        return list(self._file_of)

    def __contains__(self, name: str) -> bool:
        return name in self._file_of

    def tensor(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """The caller states the shape that the config implies, so native code never meets another."""
        if name not in self:
            raise ModelError(
                f"{self.name} has no tensor '{name}', which its config implies with shape {shape}."
            )
        tensor = self._file_of[name].tensor(name)
        if tensor.shape != shape:
            raise ModelError(
                f"Tensor '{name}' of {self.name} has shape {tensor.shape}, but its config implies {shape}."
            )
        return tensor

    def close(self) -> None:
        """Lets go of the files. Tensors already handed out stay valid, and keep their own file mapped."""
        self._file_of = {}


def open_checkpoint(
    model: str | os.PathLike[str],
    *,
    progress: bool = True,
    check_config: Callable[[Config], object] | None = None,
) -> Checkpoint:
    """Opens a folder or a Hugging Face id, downloading what the cache lacks.

    `check_config` is called once, before any weights are fetched or opened, and raises to refuse the model.
    """
    name = os.fspath(model)
    try:
        folder = _find_folder(name, may_be_id=isinstance(model, str))
        if folder is not None:
            layout.require_checkpoint_files(name, [path.name for path in folder.iterdir()])
    except OSError as error:
        raise ModelError(f"Cannot read {error.filename or name}: {error.strerror}.") from error

    def check_folder(folder: Path) -> None:
        config = Config.read(folder / layout.CONFIG)
        _refuse_quantized(name, config)
        if check_config is not None:
            check_config(config)

    if folder is None:
        # Imported here because the HTTP client is slow to load, and a cached model has no use for it.
        from longstride.checkpoints.hub import download

        folder = download(name, progress=progress, check_folder=check_folder)
    else:
        check_folder(folder)
    return Checkpoint(name, folder, Config.read(folder / layout.CONFIG))


def _find_folder(name: str, *, may_be_id: bool) -> Path | None:
    """The model's folder on this machine, or None for an id that has to be downloaded."""
    if not name:
        raise ModelError("The model name is empty. Give a folder or a Hugging Face id.")
    # Path.expanduser raises on an unknown ~user, which is only one more mistyped path.
    path = Path(os.path.expanduser(name)).absolute()  # noqa: PTH111
    if path.is_dir():
        return path
    if path.exists():
        if path.suffix == ".gguf":
            raise ModelError(f"{name} is a GGUF file, which is not supported yet. Use a safetensors model.")
        raise ModelError(f"{name} is a file. Give the folder that holds {layout.CONFIG} and the weights.")
    if may_be_id and _HUB_ID.fullmatch(name):
        return CachedRepository(name).complete_snapshot()
    raise ModelError(
        f"There is no folder {name}. Check the path, or give a Hugging Face id in the form owner/name."
    )


def _refuse_quantized(name: str, config: Config) -> None:
    for settings in (config, config.section("text_config")):
        if "quantization_config" in settings:
            method = settings.section("quantization_config").text("quant_method", "an unnamed method")
            raise ModelError(
                f"{name} is quantised with {method} (its config has a quantization_config), which is not "
                "supported yet. Use the unquantised model, with weights q8 or q4."
            )


def _open_weights(folder: Path) -> dict[str, SafetensorsFile]:
    """The file that holds each tensor. A single file wins over an index, as it does in transformers."""
    if (folder / layout.WEIGHTS).exists() or not (folder / layout.WEIGHTS_INDEX).exists():
        file = SafetensorsFile(folder / layout.WEIGHTS)
        return dict.fromkeys(file.tensor_names, file)
    shard_map = layout.read_shard_map(folder)
    files: dict[str, SafetensorsFile] = {}
    for name, shard in shard_map.items():
        if shard not in files:
            files[shard] = SafetensorsFile(folder / shard)
        if name not in files[shard]:
            raise ModelError(
                f"{folder / shard} lacks tensor '{name}', which {layout.WEIGHTS_INDEX} places there. "
                "Download the model again."
            )
    return {name: files[shard] for name, shard in shard_map.items()}
