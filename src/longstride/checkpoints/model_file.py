"""Reads a model's files, which another program may overwrite or truncate at any moment.

They are read and not mapped: a mapping would show the new bytes, and kill the process on a page that is gone.
A read gives the bytes that the file had when it was opened, or raises ModelError.
"""

import math
import os
import weakref
import zlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from longstride.errors import ModelError

# What each thread reads at a time for checksums. It stays in the processor's cache until it is summed.
_CHECKSUM_BYTES = 1 << 18
_CHECKSUM_THREADS = 4


class Stamps:
    """The state of some paths at one moment, present or not, to tell later whether any has changed."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._stamps = {path: _stamp(path) for path in paths}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stamps) and self._stamps == other._stamps

    def __hash__(self) -> int:
        return hash(frozenset(self._stamps.items()))

    def require_unchanged(self) -> None:
        for path, stamp in self._stamps.items():
            if _stamp(path) != stamp:
                raise _changed(path)


class ModelFile:
    """An open file, which is sliced like bytes. It is closed once nothing refers to it."""

    def __init__(self, path: Path) -> None:
        """Opens the file, or raises OSError."""
        self.path = path
        self._handle = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._handle).atexit = False  # a thread may be reading at exit
        self._stamp = _stamp(self._handle)
        self._size = os.fstat(self._handle).st_size

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, part: slice) -> bytes:
        start, stop, _ = part.indices(self._size)
        data = np.empty(max(0, stop - start), np.uint8)
        self.read_into(data, start)
        self.require_unchanged()
        return data.tobytes()

    def read_into(self, out: NDArray[np.uint8], start: int) -> None:
        """Fills a flat array. The caller then makes sure that the bytes are the original ones."""
        while out.size:
            try:
                count = os.preadv(self._handle, [out.data], start)
            except OSError as error:
                raise ModelError(f"Cannot read {self.path}: {error.strerror}.") from error
            if count == 0:
                raise _changed(self.path)
            out, start = out[count:], start + count

    def require_unchanged(self) -> None:
        """Vouches for all reads so far: a write moves the file's change time before it moves any byte."""
        if _stamp(self._handle) != self._stamp:
            raise _changed(self.path)


class StoredArray:
    """An array that lies in a file. Indexing reads some of its rows, along the first dimension."""

    def __init__(self, file: ModelFile, start: int, shape: tuple[int, ...], dtype: DTypeLike) -> None:
        self.shape, self.dtype, self.size = shape, np.dtype(dtype), math.prod(shape)
        self._file, self._start = file, start
        self._row_bytes = math.prod(shape[1:]) * self.dtype.itemsize
        self._checksums: NDArray[np.uint32] | None = None
        self._whole: NDArray[Any] | None = None

    def __len__(self) -> int:
        return self.shape[0] if self.shape else 1

    def __getitem__(self, rows: slice | NDArray[np.intp]) -> NDArray[Any]:
        if isinstance(rows, slice):
            rows = np.arange(*rows.indices(len(self)))
        if rows.size and not -len(self) <= rows.min() <= rows.max() < len(self):
            raise IndexError(f"The array has only {len(self)} rows.")
        rows = rows % len(self)
        # Neighbours in the file are read in one call, whatever order they are wanted in.
        distinct, places = np.unique(rows, return_inverse=True)
        data = self._read(distinct)
        if not np.array_equal(rows, distinct):
            data = data[places]
        return data.view(self.dtype).reshape(len(rows), *self.shape[1:])

    def reshape(self, *shape: int) -> "StoredArray":
        if math.prod(shape) != self.size:
            raise ValueError(f"An array of shape {self.shape} cannot take the shape {shape}.")
        return StoredArray(self._file, self._start, shape, self.dtype)

    def read(self) -> NDArray[Any]:
        return self[:].reshape(self.shape)

    def whole(self) -> NDArray[Any]:
        """Reads the array, and keeps it until `release`. For a reader that goes through it by columns."""
        if (whole := self._whole) is None:
            whole = self._whole = self.read()
        return whole

    def release(self) -> None:
        self._whole = None

    def record_checksums(self) -> None:
        """Reads every row once. From then on a row is judged by its checksum, and not by the file's times.

        So the file may be renamed, deleted, replaced by another or touched, and its rows still be read.
        """

        def checksums(first: int) -> list[int]:
            return _checksums(self._read(np.arange(first, min(first + each, len(self)))))

        each = max(1, _CHECKSUM_BYTES // max(1, self._row_bytes))
        with ThreadPoolExecutor(_CHECKSUM_THREADS) as threads:
            parts = threads.map(checksums, range(0, len(self), each))
            self._checksums = np.fromiter((value for part in parts for value in part), np.uint32)

    def _read(self, rows: NDArray[np.intp]) -> NDArray[np.uint8]:
        """Reads the bytes of some rows, whose numbers ascend."""
        data = np.empty((len(rows), self._row_bytes), np.uint8)
        run_starts = np.flatnonzero(np.diff(rows, prepend=-2) != 1).tolist()
        for first, end in pairwise([*run_starts, len(rows)]):
            self._file.read_into(data[first:end].ravel(), self._start + int(rows[first]) * self._row_bytes)
        if self._checksums is None:
            self._file.require_unchanged()
        elif _checksums(data) != self._checksums[rows].tolist():
            raise _changed(self._file.path)
        return data


def _checksums(rows: NDArray[np.uint8]) -> list[int]:
    return [zlib.crc32(rows[at].data) for at in range(len(rows))]


def _stamp(file: Path | int) -> tuple[int, ...] | None:
    """What a write, a truncation or a replacement alters. The change time cannot be set back."""
    try:
        status = os.stat(file)  # noqa: PTH116 (it may be a handle)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _changed(path: Path) -> ModelError:
    return ModelError(f"{path} has changed since it was opened. Load the model again.")
