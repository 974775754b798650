"""Says when two computations give the same bits: the one identity of models and of cached state.

`Numerics` is all that decides the arithmetic, and `PrefixKeys` all that it is applied to. A pool in memory
has one `Numerics` for life, so that is worked out only for what leaves the process.
"""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from longstride._native import PAGE_SLOTS
from longstride.checkpoints import Checkpoint, GgufCheckpoint, Tensor, layout
from longstride.checkpoints.gguf_model.naming import shards
from longstride.checkpoints.gguf_model.projector import Projector
from longstride.errors import ModelError

ARITHMETIC = 2  # goes up whenever a golden hash changes


@dataclass(frozen=True)
class Numerics:
    """A model and the way that it is computed. Equal numerics turn equal content into equal bits."""

    model: str  # from `model_digest`
    weights: str  # the format that was asked for
    cache: str  # the format of keys and values
    arithmetic: int = ARITHMETIC


class PrefixKeys:
    """The keys of one sequence's prefixes: a hash of each page's content, chained from a namespace.

    A slot's content is an integer of any size, which must decide all that is computed there: a token's id,
    or for a part of a picture a hash of the pixels and the place. Content only grows from call to call.
    """

    def __init__(self, salt: str | None, adapter: str | None = None) -> None:
        """`adapter` is the digest of an adapter's content, since a name may later mean another."""
        scope = {"salt": salt} | ({"adapter": adapter} if adapter else {})
        self.namespace = hashlib.sha256(ascii(scope).encode()).digest()
        self._chain = [self.namespace]  # by the number of full pages

    def copy(self) -> "PrefixKeys":
        keys = PrefixKeys(None)
        keys.namespace, keys._chain = self.namespace, list(self._chain)
        return keys

    def at(self, content: Sequence[int], length: int) -> bytes:
        """The key of the first `length` slots, which is also that of the page where they end."""
        full, rest = divmod(length, PAGE_SLOTS)
        for start in range((len(self._chain) - 1) * PAGE_SLOTS, length - rest, PAGE_SLOTS):
            self._chain.append(_link(self._chain[-1], content[start : start + PAGE_SLOTS]))
        return _link(self._chain[full], content[length - rest : length]) if rest else self._chain[full]


def fingerprint(tensors: Iterable[Tensor]) -> str:
    """Hashes a row of each tensor, which cheaply tells a fine-tune from its base. Trained heads store it.

    It misses most changes, so it may decide what is guessed but never what is reused.
    """
    digest = hashlib.sha256()
    for tensor in tensors:
        if tensor.shape and tensor.row_count:
            middle = tensor.row_count // 2
            digest.update(tensor.rows(slice(middle, middle + 1)).to_float32().tobytes())
            tensor.release()
    return digest.hexdigest()


def model_digest(checkpoint: Checkpoint) -> str:
    """Hashes every byte of a model's files, wherever they lie. Batch records store it, so it is fixed."""
    digests = b""
    for path in model_files(checkpoint):
        try:
            with path.open("rb") as file:
                digests += hashlib.file_digest(file, "sha256").digest()
        except OSError as error:
            raise ModelError(f"Cannot read {path}: {error.strerror}.") from error
    checkpoint.require_unchanged()  # or these were not the files that it opened
    return hashlib.sha256(digests).hexdigest()


def _link(parent: bytes, content: Sequence[int]) -> bytes:
    return hashlib.sha256(parent + ",".join(map(str, content)).encode()).digest()


def model_files(checkpoint: Checkpoint) -> list[Path]:
    return _whole_model_files(checkpoint) + (checkpoint.adapter.files if checkpoint.adapter else [])


def _whole_model_files(checkpoint: Checkpoint) -> list[Path]:
    folder = checkpoint.folder
    if isinstance(checkpoint, GgufCheckpoint | Projector):
        return [folder / name for name in shards(Path(checkpoint.config.source).name)]
    weights = layout.weight_files(folder, [path.name for path in folder.iterdir()])
    inside = (
        path.relative_to(folder).as_posix() for pattern in ("*", "*_*/*") for path in folder.glob(pattern)
    )
    stages = layout.pipeline_files(list(inside)) if (folder / layout.MODULES).exists() else []
    return [folder / name for name in (*layout.SETTINGS_FILES, *weights, *stages) if (folder / name).exists()]
