"""Encodes pictures on a thread of its own, and remembers the latest results.

Its program takes turns with the engine's on the one thread pool, so streams go on meanwhile.
"""

import threading
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np

from longstride import _native
from longstride.cache import pages_for
from longstride.checkpoints import Tensor
from longstride.errors import GenerationError
from longstride.graph import Grid, Program, Span
from longstride.graph.vision import VisionGraph
from longstride.models.vision.encoder import VECTORS, Floats, VisionEncoder
from longstride.pictures import Pixels, Source, decode

# Of vectors that no sequence holds. They serve a picture that comes again after other text, or whose pages
# have left the prefix cache.
KEPT_BYTES = 64 << 20


@dataclass(frozen=True, eq=False)
class Picture:
    """A picture that has been checked. It stays as it was sent, which is far smaller than its pixels."""

    source: Source = field(repr=False)
    digest: bytes  # of its pixels, and of the settings that turn those into tiles
    shapes: Sequence[tuple[int, int]]  # each tile's rows and columns of tokens


@dataclass(eq=False)
class Encoding:
    """The vectors of each of a picture's tiles, which may be yet to come."""

    key: tuple[str | None, bytes]  # the cache salt, and the picture's digest
    size: int  # in bytes
    tiles: Future[list[Floats]] = field(default_factory=Future)
    users: int = 0


class PictureEncoder:
    """Hands out encodings, to any thread. The weights are packed when the first is needed."""

    def __init__(
        self, architecture: VisionEncoder, graph: VisionGraph, table: Tensor, runtime: _native.Runtime
    ) -> None:
        """`table` has the encoder's learned positions."""
        self.encoded = 0  # pictures, since it was made
        self._architecture, self._graph, self._table, self._runtime = architecture, graph, table, runtime
        self._loaded: tuple[Program, Floats] | None = None
        self._encodings: OrderedDict[tuple[str | None, bytes], Encoding] = OrderedDict()  # latest used last
        self._lock = threading.Lock()
        self._thread = ThreadPoolExecutor(1, "longstride-pictures")
        self._closed = False

    @property
    def is_loaded(self) -> bool:
        return self._loaded is not None

    def acquire(self, picture: Picture, salt: str | None) -> Encoding:
        """Returns a picture's encoding, which is begun if need be. Each cache salt has its own."""
        key = salt, picture.digest
        with self._lock:
            if (encoding := self._encodings.get(key)) is None:
                tokens = sum(rows * columns for rows, columns in picture.shapes)
                encoding = Encoding(key, 4 * tokens * self._graph.outputs[VECTORS].width)
                self._thread.submit(self._work, picture, encoding)
                self._encodings[key] = encoding
            self._encodings.move_to_end(key)
            encoding.users += 1
            return encoding

    def release(self, encoding: Encoding) -> None:
        """Lets an encoding be forgotten. One that is unfinished, and that nobody else wants, is given up."""
        with self._lock:
            encoding.users -= 1
            idle = [each for each in self._encodings.values() if not each.users and each.tiles.done()]
            excess = sum(each.size for each in idle) - KEPT_BYTES
            for oldest in idle:
                if excess > 0:
                    excess -= self._encodings.pop(oldest.key).size

    def close(self) -> None:
        """Stops at once, even in the middle of a pass."""
        self._closed = True
        if self._loaded:
            self._loaded[0].abandon()
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _work(self, picture: Picture, encoding: Encoding) -> None:
        try:
            self._require_wanted(encoding)
            self._loaded = self._loaded or self._load()
            tiles = []
            for tile in self._architecture.tiles(decode(picture.source)):
                self._require_wanted(encoding)
                tiles.append(self._encode(tile, *self._loaded))
        except BaseException as error:
            with self._lock:
                self._forget(encoding)  # so that the next request tries again
            encoding.tiles.set_exception(GenerationError.wrapping(error))
        else:
            self.encoded += 1
            encoding.tiles.set_result(tiles)

    def _require_wanted(self, encoding: Encoding) -> None:
        self._require_open()
        with self._lock:
            if not encoding.users:
                self._forget(encoding)  # under the same lock, or somebody might take it up meanwhile
                raise GenerationError("Nobody waits for the picture.")

    def _require_open(self) -> None:
        if self._closed:
            raise GenerationError.closed()

    def _forget(self, encoding: Encoding) -> None:
        if self._encodings.get(encoding.key) is encoding:
            del self._encodings[encoding.key]

    def _load(self) -> tuple[Program, Floats]:
        rows, table = self._architecture.max_patches, self._table.to_float32()
        program = Program(
            self._graph,
            self._runtime.sibling(),
            pages=pages_for(rows) if self._graph.page_bytes else 0,
            max_rows=rows,
            advance=lambda _: self._require_open(),
        )
        return program, table

    def _encode(self, tile: Pixels, program: Program, table: Floats) -> Floats:
        (rows, columns), inputs = self._architecture.inputs(tile, table)
        count, merge = rows * columns, self._architecture.merge
        wanted = (rows // merge) * (columns // merge)
        span = Span(
            [0] * count, count, (), range(program.store.pages), wanted, grids=[Grid(0, rows, columns)]
        )
        program.run([span], inputs)
        self._require_open()  # or the pass was cut short
        vectors = program.outputs[VECTORS].array()[:wanted].copy()
        if not np.isfinite(vectors).all():
            raise GenerationError("The vision encoder gave numbers that are not finite. It may be damaged.")
        return vectors
