"""The disk cache's threads, which move pages and states to and from its folder while the engine runs.

Nothing is pinned while it waits to be written, so a slow disk cannot fill the cache. The writer copies the
memory where it lies. If the engine wants that memory first, it leaves the writer a copy, or drops the entry.
"""

import hashlib
import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from queue import SimpleQueue

import numpy as np

from longstride.cache.disk_folder import Bytes, Folder

PATIENCE_SECONDS = 10.0  # a disk that does nothing for this long is not waited for

_log = logging.getLogger("longstride")

_READERS = 4  # one thread checks about 1 GB a second, and an SSD gives several
_MAX_RESCUED_BYTES = 64 << 20  # which bounds both the memory and the copying that a slow disk costs a step

Task = Callable[[], None]
Copy = Callable[[int, Bytes], None]


@dataclass(eq=False)
class Blocks:
    """One kind of a model's cached memory (pages, window pages or states), as opaque blocks with ids."""

    identity: bytes  # of the kind, and of all that decides its bits but the prefix
    size: int
    copy_out: Copy
    copy_in: Copy
    unwritten: dict[int, list["_Write"]] = field(default_factory=dict)  # by id; for the engine's thread only

    def name(self, key: bytes) -> str:
        return hashlib.sha256(self.identity + key).hexdigest()

    def copy(self, block: int) -> Bytes:
        data = np.empty(self.size, np.uint8)
        self.copy_out(block, data)
        return data


@dataclass(eq=False)
class _Write:
    blocks: Blocks
    block: int
    used: int  # nanoseconds
    fresh: bool  # just computed. Any other is written only if the folder has lost it
    released: bool = False  # its memory may have other content by now
    rescued: Bytes | None = None

    def data(self) -> Bytes | None:
        """Copies the block. `released` is set before its memory changes, so a look afterwards is enough."""
        data = None if self.released else self.blocks.copy(self.block)
        return self.rescued if self.released else data


class DiskCache:
    def __init__(self, folder: Folder, is_intact: Callable[[], bool]) -> None:
        """Starts the threads. Nothing is written unless the model's files are still intact."""
        self._folder = folder
        self._is_intact = is_intact
        self._lock = threading.Condition()
        self._writes: dict[str, _Write] = {}  # by name, until it is in the folder
        self._rescued_bytes = 0
        self.last_read = 0.0  # when a read last ended, on the monotonic clock
        # Searches have their own thread, so that a short prompt never waits for the reading of a long one.
        self.searches: SimpleQueue[Task | None] = SimpleQueue()
        self.reads: SimpleQueue[Task | None] = SimpleQueue()
        self._writer: SimpleQueue[Task | None] = SimpleQueue()
        self._queues = [self.searches, self._writer, *[self.reads] * _READERS]
        for queue in self._queues:
            threading.Thread(target=_serve, args=(queue,), name="longstride-disk", daemon=True).start()

    def has(self, blocks: Blocks, key: bytes) -> bool:
        name = blocks.name(key)
        write = self._writes.get(name)
        waiting = write is not None and (not write.released or write.rescued is not None)
        return waiting or self._folder.has(name, blocks.size)

    def read(self, blocks: Blocks, key: bytes) -> Bytes | None:
        name = blocks.name(key)
        data = write.data() if (write := self._writes.get(name)) else None
        if data is None:
            data = self._folder.read(name, blocks.size)
        self.last_read = time.monotonic()
        return data

    def save(self, blocks: Blocks, block: int, key: bytes, used: int, *, fresh: bool) -> None:
        """Queues a block, of which the part that `key` covers must not change until `release`."""
        name = blocks.name(key)
        with self._lock:
            if write := self._writes.get(name):
                write.used, write.fresh = used, write.fresh or fresh
                return
            write = self._writes[name] = _Write(blocks, block, used, fresh)
        blocks.unwritten[block] = [
            *(one for one in blocks.unwritten.get(block, ()) if not one.released),
            write,
        ]
        self._writer.put(lambda: self._write(name, write))

    def release(self, blocks: Blocks, block: int) -> None:
        """Lets a block be used for something else."""
        for write in blocks.unwritten.pop(block, ()):
            with self._lock:
                if (
                    not write.released
                    and write.fresh
                    and self._rescued_bytes + blocks.size <= _MAX_RESCUED_BYTES
                ):
                    write.rescued = blocks.copy(block)
                    self._rescued_bytes += blocks.size
                write.released = True

    def flush(self) -> None:
        """Waits until all that is queued has been written, unless the disk has stopped."""
        with self._lock:
            while self._writes and self._lock.wait(PATIENCE_SECONDS):
                pass

    def close(self) -> None:
        self.flush()
        for queue in self._queues:
            queue.put(None)

    def _write(self, name: str, write: _Write) -> None:
        used = write.used
        try:
            if write.fresh or not self._folder.touch(name, write.blocks.size, used):
                data = write.data()
                if data is not None and self._is_intact():
                    self._folder.write(name, data, used)
            if write.used != used:
                self._folder.touch(name, write.blocks.size, write.used)
        finally:
            with self._lock:
                del self._writes[name]
                self._rescued_bytes -= 0 if write.rescued is None else write.blocks.size
                write.released, write.rescued = True, None
                self._lock.notify_all()


def _serve(queue: SimpleQueue[Task | None]) -> None:
    while task := queue.get():
        try:
            task()
        except Exception:  # as for lack of memory. It costs a recompute, and the thread must go on
            _log.exception("The disk cache failed on an entry.")
        del task  # which would keep a model's memory alive
