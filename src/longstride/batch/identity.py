"""All that decides a job's answers, as its records carry it. Every detail here is part of their format."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

from longstride.checkpoints import Checkpoint, GgufCheckpoint, layout
from longstride.checkpoints.gguf_model.naming import shards
from longstride.errors import ModelError

Identity: TypeAlias = dict[str, Any]

_DIGITS = 16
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


def identify(input_digest: str, checkpoint: Checkpoint, weights: str, flags: Mapping[str, Any]) -> Identity:
    """Numbers are kept as they are, and all else as a digest."""
    values = {
        name: value if isinstance(value, int | float) else _digest(json.dumps(value).encode())
        for name, value in sorted(flags.items())
    }
    return {"input": input_digest[:_DIGITS], "model": _model_digest(checkpoint), "weights": weights, **values}


def differences(before: Identity, now: Identity) -> list[str]:
    return [
        _worded(name, before.get(name), now.get(name))
        for name in now | before
        if before.get(name) != now.get(name)
    ]


def _worded(name: str, before: object, now: object) -> str:
    if name in ("input", "model"):
        return f"the {name} has changed"
    flag = f"--{name.replace('_', '-')}"
    if before is None:
        return f"{flag} was not given then"
    if before is True or (isinstance(before, str) and name != "weights"):
        return f"{flag} was given then" if now is None else f"{flag} has changed"
    return f"{flag} was {before}"


def _model_digest(checkpoint: Checkpoint) -> str:
    """Of every byte, since a fine-tune has its base's names and sizes. A model may be moved or renamed."""
    digests = b""
    for path in _model_files(checkpoint):
        try:
            with path.open("rb") as file:
                digests += hashlib.file_digest(file, "sha256").digest()
        except OSError as error:
            raise ModelError(f"Cannot read {path}: {error.strerror}.") from error
    return _digest(digests)


def _model_files(checkpoint: Checkpoint) -> list[Path]:
    folder = checkpoint.folder
    if isinstance(checkpoint, GgufCheckpoint):
        return [folder / name for name in shards(Path(checkpoint.config.source).name)]
    weights = layout.weight_files(folder, [path.name for path in folder.iterdir()])
    return [folder / name for name in (*_SETTINGS_FILES, *weights) if (folder / name).exists()]


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:_DIGITS]
