"""A model that has been found in one of this machine's stores."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self


@dataclass(frozen=True)
class StoredModel:
    name: str  # which `open_checkpoint` takes
    size: int  # of its weights on disk, in bytes
    modified: float  # in Unix time

    @classmethod
    def of(cls, name: str, weights: Iterable[Path]) -> Self:
        stats = [file.stat() for file in weights]
        return cls(name, sum(stat.st_size for stat in stats), max(stat.st_mtime for stat in stats))
