"""The disk cache's folder: one checksummed file for each entry, within a limit on their total size.

There is no index and no lock, so any number of processes may share it and any may be killed. A file appears
whole, by a rename, and ends with its own name and a CRC. Its modification time says when it was last of use.
"""

import logging
import os
import re
import secrets
import stat
import zlib
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

_log = logging.getLogger("longstride")

_OURS = re.compile(r"[0-9a-f]{64}(\.[0-9a-f]{8})?")  # an entry, or one being written. Nothing else is deleted
_TRAILER_BYTES = 64 + 4
# Shares of the limit. Between two counts of the folder a process adds only a little, so others have room too.
_TRIMMED_TO = 0.9
_RECOUNT_AFTER = 0.05


class Folder:
    """Reads entries for any thread, and writes them for one. No fault of the disk is raised."""

    def __init__(self, path: Path, limit: int) -> None:
        """Makes the folder, or raises OSError if it cannot be this user's alone."""
        self._path, self._limit = path / "prefixes", limit
        path.mkdir(0o700, parents=True, exist_ok=True)
        self._path.mkdir(0o700, exist_ok=True)
        # Files are found through this handle, so nobody can put another folder in its place.
        self._handle = os.open(self._path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        if os.fstat(self._handle).st_uid != os.geteuid():
            raise PermissionError(0, "It belongs to another user")
        os.fchmod(self._handle, 0o700)
        self._room = 0  # what may be written before the next count
        self._warned = False

    def __del__(self) -> None:
        if hasattr(self, "_handle"):
            os.close(self._handle)

    def has(self, name: str, size: int) -> bool:
        try:
            return os.stat(name, dir_fd=self._handle).st_size == size + _TRAILER_BYTES
        except OSError:
            return False

    def read(self, name: str, size: int) -> Bytes | None:
        """Returns an entry's bytes, or None if it is missing or not what was written."""
        data = np.empty(size, np.uint8)
        with suppress(OSError):
            with open(name, "rb", opener=self._open) as file:
                if file.readinto(data.data) == size and file.read(_TRAILER_BYTES) == _trailer(name, data):
                    return data
            os.unlink(name, dir_fd=self._handle)
        return None

    def touch(self, name: str, size: int, used: int) -> bool:
        """Notes when an entry was last of use, in nanoseconds. Returns whether it is there."""
        with suppress(OSError):
            os.utime(name, ns=(used, used), dir_fd=self._handle)
        return self.has(name, size)

    def write(self, name: str, data: Bytes, used: int) -> None:
        size, unfinished = data.size + _TRAILER_BYTES, f"{name}.{secrets.token_hex(4)}"
        if size > self._limit * _TRIMMED_TO:
            return
        try:
            if size > self._room:
                self._trim(size)
            self._room -= size
            with open(unfinished, "xb", opener=self._open) as file:
                file.write(data.data)
                file.write(_trailer(name, data))
            os.utime(unfinished, ns=(used, used), dir_fd=self._handle)
            os.replace(unfinished, name, src_dir_fd=self._handle, dst_dir_fd=self._handle)
        except OSError as error:
            with suppress(OSError):
                os.unlink(unfinished, dir_fd=self._handle)
            if not self._warned:
                self._warned = True
                _log.warning("Cannot write to the disk cache in %s: %s.", self._path, error.strerror)

    def _trim(self, wanted: int) -> None:
        """Deletes the least recently used entries, until there is room for `wanted` bytes."""
        found = []
        for name in filter(_OURS.fullmatch, os.listdir(self._handle)):  # noqa: PTH208
            with suppress(FileNotFoundError):  # another process has taken it
                status = os.stat(name, dir_fd=self._handle, follow_symlinks=False)
                if stat.S_ISREG(status.st_mode):
                    found.append((status.st_mtime_ns, status.st_size, name))
        excess = sum(size for _, size, _ in found) + wanted - self._limit * _TRIMMED_TO
        for _, size, name in sorted(found):
            if excess <= 0:
                break
            excess -= size
            with suppress(FileNotFoundError):
                os.unlink(name, dir_fd=self._handle)
        self._room = wanted + int(self._limit * _RECOUNT_AFTER)

    def _open(self, name: str, flags: int) -> int:
        return os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600, dir_fd=self._handle)


def _trailer(name: str, data: Bytes) -> bytes:
    return name.encode() + zlib.crc32(data.data).to_bytes(4)
