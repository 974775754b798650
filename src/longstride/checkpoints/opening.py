"""Opens the checkpoint that a model's name, as the user wrote it, stands for."""

import os
import re
import time
from collections.abc import Callable
from pathlib import Path

from longstride.checkpoints import layout, ollama_store
from longstride.checkpoints.checkpoint import Checkpoint, open_folder, read_config
from longstride.checkpoints.config import Config
from longstride.checkpoints.gguf_model import naming
from longstride.checkpoints.gguf_model.checkpoint import GgufCheckpoint
from longstride.checkpoints.gguf_model.header import MAGIC
from longstride.checkpoints.ollama_model import open_stored
from longstride.errors import ModelError, OptionError

_HUB_ID = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)
# As a browser shows a repository, and as Ollama names one.
_HUB_ADDRESS = re.compile(r"(?:https?://)?(?:huggingface|hf)\.co/([\w.-]+/[\w.-]+(?::[\w.-]+)?)", re.ASCII)


def open_checkpoint(
    model: str | os.PathLike[str],
    *,
    revision: str | None = None,
    progress: bool = True,
    pictures: bool = True,
    check_config: Callable[[Config], object] | None = None,
    check_tokenizer: Callable[[Path | Config], object] | None = None,
) -> Checkpoint:
    """Opens a folder, a GGUF file, `ollama:NAME` or a Hugging Face id, downloading what the cache lacks.

    A folder or an id may end in `:QUANT`, to pick one of its GGUF models. `check_config` is called once, and
    raises to refuse the model: before any weights are fetched, unless the config is inside them.
    `check_tokenizer` is called only before weights are fetched, with the folder of all the other files, or
    with the metadata at the start of a GGUF file. Without `pictures`, no mmproj is downloaded.
    """
    name = os.fspath(model)
    if not name:
        raise ModelError("The model name is empty. Give a folder, a GGUF file or a Hugging Face id.")
    check = check_config or (lambda config: None)

    if isinstance(model, str) and name.startswith(ollama_store.PREFIX):
        if revision is not None:
            raise OptionError(f"{name} has tags, as in ollama:NAME:TAG, not revisions. Leave out --revision.")
        opened = time.time_ns()
        stored = open_stored(name, ollama_store.find(name))
        stored.opened = opened
        check(stored.config)
        return stored

    def check_folder(folder: Path) -> None:
        check(read_config(folder))

    try:
        _refuse_address(name)
        place, quant = _split(name)
        path = _find(place, quant, may_be_id=isinstance(model, str))
    except OSError as error:
        raise ModelError(f"Cannot read {error.filename or name}: {error.strerror}.") from error
    downloaded = False
    if path is None:
        # Imported here because huggingface_hub is slow to load, and a path has no use for it.
        from longstride.checkpoints import hub

        checks = hub.Checks(check_folder, check_tokenizer or (lambda source: None))
        path, downloaded = hub.fetch(
            place, quant, revision, progress=progress, checks=checks, pictures=pictures
        )
    elif revision is not None:
        raise OptionError(
            f"{place} is a path, and only a model on the Hub has revisions. Leave out --revision."
        )
    elif path.is_dir():
        check_folder(path)
    opened = time.time_ns()
    checkpoint = open_folder(name, path) if path.is_dir() else GgufCheckpoint(name, path)
    checkpoint.opened, checkpoint.downloaded = opened, downloaded
    if isinstance(checkpoint, GgufCheckpoint):
        check(checkpoint.config)
    return checkpoint


def hub_id(name: str) -> str | None:
    """Returns the repository that a model's name stands for, or None if it is a path."""
    place = _split(name)[0] if len(name) < 256 else name
    return place if _HUB_ID.fullmatch(place) and not local_path(place).exists() else None


def _refuse_address(name: str) -> None:
    match = _HUB_ADDRESS.match(name)
    if (match or "://" in name) and not local_path(_split(name)[0]).exists():
        file = re.search(r"/([^/?]+\.gguf)", name)
        example = (match[1] + (f":{file[1]}" if file else "")) if match else "owner/name"
        raise ModelError(f"{name} is an address. Give a path, or a Hugging Face id, as in {example}")


def _split(name: str) -> tuple[str, str | None]:
    """Splits off a trailing `:QUANT`, unless the colon is part of a path."""
    place, _, quant = name.rpartition(":")
    return (place, quant) if place and quant and not local_path(name).exists() else (name, None)


def local_path(name: str) -> Path:
    # Path.expanduser raises on an unknown ~user, which is only one more mistyped path.
    return Path(os.path.expanduser(name)).absolute()  # noqa: PTH111


def _find(place: str, quant: str | None, *, may_be_id: bool) -> Path | None:
    """Returns the model's folder or GGUF file, or None for a Hugging Face id."""
    path = local_path(place)
    if path.is_dir():
        return _find_in_folder(place, path, quant)
    if path.exists():
        if not _is_gguf(path):
            raise ModelError(
                f"{place} is a file. Give the folder that holds {layout.CONFIG} and the weights, "
                "or a GGUF file."
            )
        if quant is not None:
            raise ModelError(f"{place} is a single GGUF model. Leave out ':{quant}'.")
        return path
    if place.endswith(".gguf") and quant is None:
        raise ModelError(f"There is no file {place}. Check the path; on the Hub, use owner/name:FILE.gguf.")
    if may_be_id and _HUB_ID.fullmatch(place):
        return None
    raise ModelError(
        f"There is no folder {place}. Check the path, or give a Hugging Face id in the form owner/name."
    )


def _find_in_folder(place: str, folder: Path, quant: str | None) -> Path:
    files = [path.name for path in folder.iterdir()]
    if quant is not None or not (layout.has_safetensors(files) or naming.has_model(files)):
        # A repository keeps a split model in a folder of its own.
        files += [path.relative_to(folder).as_posix() for path in folder.glob("*/*.gguf")]
    if quant is not None or layout.is_gguf_only(files):
        return folder / naming.choose(place, files, quant)[0]
    layout.require_checkpoint_files(place, files)
    return folder


def _is_gguf(path: Path) -> bool:
    """Whether this is a GGUF file, by name or content: some tools store a model under its hash alone."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return naming.is_gguf(path.name) or file.read(len(MAGIC)) == MAGIC
