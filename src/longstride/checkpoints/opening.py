"""From a model's name, as the user wrote it, to its checkpoint."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from longstride.checkpoints import layout
from longstride.checkpoints.checkpoint import Checkpoint, open_folder, read_config
from longstride.checkpoints.config import Config
from longstride.checkpoints.hub_cache import CachedRepository
from longstride.errors import ModelError

_HUB_ID = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)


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
        config = read_config(name, folder)
        if check_config is not None:
            check_config(config)

    if folder is None:
        # Imported here because the HTTP client is slow to load, and a cached model has no use for it.
        from longstride.checkpoints.hub import download

        folder = download(name, progress=progress, check_folder=check_folder)
    else:
        check_folder(folder)
    return open_folder(name, folder)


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
