"""Training samples on disk, in numbered files that never change once written."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from longstride.errors import LongstrideError
from longstride.training.files import write_atomically

CANDIDATES = 8
MAX_ROWS = 512  # of one sample: a long prompt loses its start

_FILE_ROWS = 4096
_ROW_TENSORS = ("tokens", "states", "candidates")


@dataclass(frozen=True)
class Sample:
    """A prompt and its answer, with a row for each token that the model has read."""

    number: int
    held_out: bool
    tokens: NDArray[np.int32]
    states: NDArray[np.float16]  # [rows, hidden]: what the output head reads after each token
    candidates: NDArray[np.int32]  # [rows, CANDIDATES]: for the next token, best first; -1 inside the prompt


class Entry(NamedTuple):
    file: Path
    start: int
    rows: int
    number: int
    held_out: bool


def row_bytes(hidden: int) -> int:
    """Returns the bytes that a row takes on disk, with its share of the files' headers."""
    return 2 * hidden + 4 * CANDIDATES + 16


class SampleStore:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._unsaved: list[Sample] = []
        self.entries = [
            entry for file in sorted(folder.glob("samples-*.safetensors")) for entry in _entries(file)
        ]
        self.rows = sum(entry.rows for entry in self.entries)  # the unsaved included

    def usable(self, *held_out: bool) -> bool:
        """Whether there is something to train on and to test on. `held_out` is for samples yet to come."""
        return (
            len({*held_out, *(e.held_out for e in self.entries), *(s.held_out for s in self._unsaved)}) == 2
        )

    @property
    def next_number(self) -> int:
        return max((entry.number + 1 for entry in self.entries), default=0)

    def add(self, sample: Sample) -> None:
        self._unsaved.append(sample)
        self.rows += len(sample.tokens)
        if sum(len(each.tokens) for each in self._unsaved) >= _FILE_ROWS:
            self.save()

    def save(self) -> None:
        if not self._unsaved:
            return
        tensors = {name: np.concatenate([getattr(s, name) for s in self._unsaved]) for name in _ROW_TENSORS}
        tensors["index"] = np.array([(len(s.tokens), s.number, s.held_out) for s in self._unsaved], np.int64)
        file = self._folder / f"samples-{self._unsaved[0].number:08}.safetensors"
        write_atomically(file, save(tensors))
        self.entries += _entries(file)
        self._unsaved = []

    def read(self, entry: Entry) -> Sample:
        with safe_open(entry.file, framework="numpy") as file:
            rows = (file.get_slice(name)[entry.start : entry.start + entry.rows] for name in _ROW_TENSORS)
            return Sample(entry.number, entry.held_out, *rows)

    def favourites(self) -> NDArray[np.int32]:
        """Returns the model's first choice at every position of the answers that are trained on."""
        parts = []
        for entry in self.entries:
            if not entry.held_out:
                with safe_open(entry.file, framework="numpy") as file:
                    parts.append(file.get_slice("candidates")[entry.start : entry.start + entry.rows][:, 0])
        chosen: NDArray[np.int32] = np.concatenate(parts)
        return chosen[chosen >= 0]


def _entries(path: Path) -> Iterator[Entry]:
    try:
        with safe_open(path, framework="numpy") as file:
            index = file.get_tensor("index").tolist()
    except SafetensorError as error:
        raise LongstrideError(
            f"{path} is damaged ({error}). Delete it, and run the command again."
        ) from error
    start = 0
    for rows, number, held_out in index:
        yield Entry(path, start, rows, number, bool(held_out))
        start += rows
