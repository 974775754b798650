"""A LoRA adapter as PEFT saves it: for each of some matrices, a pair of thin ones whose product is added."""

import hashlib
import os
import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from longstride.checkpoints import layout
from longstride.checkpoints.adapter_config import MERGE_ADVICE, AdapterConfig
from longstride.checkpoints.model_file import Stamps
from longstride.checkpoints.safetensors_file import SafetensorsFile
from longstride.checkpoints.tensor import Tensor
from longstride.errors import ModelError

MAX_RANK = 4096

_TENSOR = re.compile(r"(?:base_model\.model\.)?(.+)\.(lora_A|lora_B|base_layer)(?:\.default)?\.weight")


@dataclass(frozen=True)
class Update:
    """What an adapter adds to one module's matrix: `b @ a`, times `scale`."""

    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]
    scale: float
    base: Tensor | None  # PEFT saves a copy of the matrix itself, if that is the output head

    @property
    def rank(self) -> int:
        return self.a.shape[0]

    @property
    def shape(self) -> tuple[int, int]:
        return self.b.shape[0], self.a.shape[1]


class Adapter:
    """An adapter whose files have been checked. `name` is its path or id, as the user wrote it."""

    def __init__(self, name: str, folder: Path) -> None:
        self.name, self.folder = name, folder
        self.config_path, weights_path = folder / layout.ADAPTER_CONFIG, folder / layout.ADAPTER_WEIGHTS
        beside = [folder / file for file in layout.SETTINGS_FILES]  # trainers save the tokenizer here
        self.stamps = Stamps([self.config_path, weights_path, *beside])
        try:
            layout.require_adapter_files(name, os.listdir(folder))  # noqa: PTH208
        except OSError as error:
            raise ModelError(f"Cannot read {name}: {error.strerror}.") from error
        self.config = AdapterConfig(name, self.config_path)
        self.updates = self._read_updates(SafetensorsFile(weights_path))
        self.files = [self.config_path, weights_path, *filter(Path.exists, beside)]
        self.has_tokenizer = folder / "tokenizer.json" in self.files

    @cached_property
    def digest(self) -> str:
        """Hashes all that the adapter computes, and nothing else: not its name, its place or its notes.

        Batch records store it, so it is fixed.
        """
        digest = hashlib.sha256()
        for module, update in sorted(self.updates.items()):
            digest.update(f"{module} {update.shape} {update.rank} {update.scale.hex()}".encode())
            for tensor in (update.a, update.b):
                digest.update(tensor.to_float32().tobytes())
                tensor.release()
        self.require_unchanged()
        return digest.hexdigest()

    def require_unchanged(self) -> None:
        """Raises if its files have changed since they were opened, as a trainer may be writing them."""
        self.stamps.require_unchanged()

    def _read_updates(self, file: SafetensorsFile) -> dict[str, Update]:
        modules: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for name in file.tensor_names:
            if (found := _TENSOR.fullmatch(name)) is None:
                raise ModelError(
                    f"The adapter {self.name} holds '{name}', and only lora_A and lora_B of linear layers "
                    f"are supported. {MERGE_ADVICE}"
                )
            modules[found[1]][found[2]] = file.tensor(name)
        updates = {
            name: self._update(name, parts) for name, parts in modules.items() if self.config.targets(name)
        }
        if not updates:
            raise ModelError(
                f"The adapter {self.name} holds no tensors for the modules that its config names."
            )
        return updates

    def _update(self, module: str, parts: dict[str, Tensor]) -> Update:
        rank = self.config.rank(module)
        if rank > MAX_RANK:
            raise ModelError(f"The adapter {self.name} has rank {rank}, but the limit is {MAX_RANK}.")
        for axis, part in enumerate(("lora_A", "lora_B")):
            if part not in parts:
                raise ModelError(f"The adapter {self.name} lacks the {part} of '{module}'.")
            if len(shape := parts[part].shape) != 2 or shape[axis] != rank:
                raise ModelError(
                    f"Tensor '{parts[part].name}' of {self.name} has shape {shape}, but its config implies a "
                    f"matrix of rank {rank}."
                )
        return Update(parts["lora_A"], parts["lora_B"], self.config.scale(module), parts.get("base_layer"))
