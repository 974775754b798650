"""Which files make up a checkpoint. The same rules serve a folder and a repository's listing."""

from collections.abc import Collection
from pathlib import Path, PurePosixPath

from longstride.checkpoints.config import Config
from longstride.checkpoints.gguf_model.naming import is_gguf
from longstride.errors import ModelError

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"

_PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")


def is_gguf_only(files: Collection[str]) -> bool:
    return WEIGHTS not in files and WEIGHTS_INDEX not in files and any(map(is_gguf, files))


def require_checkpoint_files(model: str, files: Collection[str]) -> None:
    """Raises unless `files` has a config and safetensors weights, saying what it has instead."""
    if WEIGHTS in files or WEIGHTS_INDEX in files:
        if CONFIG not in files:
            raise ModelError(f"{model} has no {CONFIG}. Use a complete model in the transformers format.")
        return
    suffixes = {PurePosixPath(file).suffix for file in files}
    if ".safetensors" not in suffixes and suffixes.intersection(_PICKLE_SUFFIXES):
        raise ModelError(
            f"{model} has only pickle weights, which are never loaded because they can run code. "
            "Use a safetensors version of the model."
        )
    raise ModelError(
        f"{model} has neither {WEIGHTS} nor {WEIGHTS_INDEX}. Use a complete model in the transformers format."
    )


def read_shard_map(folder: Path) -> dict[str, str]:
    """The index's map from tensor name to shard, each shard a safetensors file inside `folder`."""
    index = Config.read(folder / WEIGHTS_INDEX)
    weight_map = index.section("weight_map")
    shard_map = {name: weight_map.text(name) for name in weight_map}
    if not shard_map:
        raise ModelError(f"{index.source} lists no tensors under 'weight_map'. Download it again.")
    for shard in dict.fromkeys(shard_map.values()):
        # Judged by name alone, since the files of a cached model are links that lead out of its folder.
        path = PurePosixPath(shard)
        if path.is_absolute() or ".." in path.parts:
            raise ModelError(f"{index.source} names {shard!r}, which is outside the model's folder.")
        if path.suffix != ".safetensors" or not shard.isprintable():
            raise ModelError(f"{index.source} names {shard!r}, which is not a safetensors file.")
    return shard_map
