"""Tells models apart by their files. Batch jobs' records hold the digest, so it must not change."""

import hashlib
from pathlib import Path

from longstride.checkpoints import layout
from longstride.checkpoints.checkpoint import Checkpoint
from longstride.checkpoints.gguf_model.checkpoint import GgufCheckpoint
from longstride.checkpoints.gguf_model.naming import shards
from longstride.errors import ModelError

_SETTINGS_FILES = (
    "config.json",
    "generation_config.json",
    "quantize_config.json",
    "quant_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/default.jinja",
    "additional_chat_templates/tool_use.jinja",
)


def model_digest(checkpoint: Checkpoint) -> str:
    """Of every byte, since a fine-tune has its base's names and sizes. A model may be moved or renamed."""
    digests = b""
    for path in _model_files(checkpoint):
        try:
            with path.open("rb") as file:
                digests += hashlib.file_digest(file, "sha256").digest()
        except OSError as error:
            raise ModelError(f"Cannot read {path}: {error.strerror}.") from error
    return hashlib.sha256(digests).hexdigest()


def _model_files(checkpoint: Checkpoint) -> list[Path]:
    folder = checkpoint.folder
    if isinstance(checkpoint, GgufCheckpoint):
        return [folder / name for name in shards(Path(checkpoint.config.source).name)]
    weights = layout.weight_files(folder, [path.name for path in folder.iterdir()])
    return [folder / name for name in (*_SETTINGS_FILES, *weights) if (folder / name).exists()]
