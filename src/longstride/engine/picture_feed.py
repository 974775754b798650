"""Where a prompt's pictures lie, and the vectors that one sequence's rows get from them."""

import hashlib
from collections.abc import Sequence
from concurrent.futures import wait
from dataclasses import dataclass
from itertools import islice

from longstride.engine.picture_encoder import Encoding, Picture, PictureEncoder
from longstride.errors import GenerationError
from longstride.graph import Grid
from longstride.models.vision.encoder import Floats

_AHEAD = 2  # pictures that a sequence holds: the one that it reads next, and one that is encoded meanwhile


@dataclass(frozen=True, eq=False)
class Placement:
    """A picture in a prompt, with the slots of each of its tiles."""

    picture: Picture
    grids: Sequence[Grid]


@dataclass(frozen=True)
class PromptPictures:
    """A prompt's pictures, in order, and how its model reads them."""

    placements: Sequence[Placement]
    encoder: PictureEncoder
    fed_token: int  # what a picture's rows give the model as their token
    two_way: bool  # a tile's rows see one another, so a pass may not end inside one

    @property
    def grids(self) -> list[Grid]:
        return [grid for placement in self.placements for grid in placement.grids]

    def content(self, tokens: list[int]) -> list[int]:
        """Returns the prompt as caches know it. A tile's slots hold its hash, which no token equals."""
        content = list(tokens)
        for placement in self.placements:
            for index, grid in enumerate(placement.grids):
                digest = hashlib.sha256(placement.picture.digest + str(index).encode()).digest()
                content[grid.start : grid.end] = [int.from_bytes(b"\1" + digest)] * (grid.end - grid.start)
        return content


class PictureFeed:
    """Holds the encodings that a running sequence is about to read. Cached slots need none."""

    def __init__(self, pictures: PromptPictures, salt: str | None) -> None:
        self.error: GenerationError | None = None
        self._pictures, self._salt = pictures, salt
        self._held: dict[Placement, Encoding] = {}

    def ready_until(self, cursor: int, length: int) -> int:
        """Asks for the next pictures, and returns how far those that are ready let the sequence be read."""
        placements, encoder = self._pictures.placements, self._pictures.encoder
        unread = list(islice((each for each in placements if each.grids[-1].end > cursor), _AHEAD + 1))
        held, self._held = self._held, {}
        for placement in unread[:_AHEAD]:
            if placement not in held:
                held[placement] = encoder.acquire(placement.picture, self._salt)
            self._held[placement] = held.pop(placement)
        for encoding in held.values():
            encoder.release(encoding)
        for placement in unread:
            if placement not in self._held or not (tiles := self._held[placement].tiles).done():
                return max(cursor, placement.grids[0].start)
            if error := tiles.exception():
                self.error = GenerationError.wrapping(error)
                return cursor
        return length

    def tile_around(self, end: int) -> Grid | None:
        """Returns the tile that a pass would cut in two by ending at `end`, if that is not allowed."""
        grids = (grid for placement in self._held for grid in placement.grids if self._pictures.two_way)
        return next((grid for grid in grids if grid.start < end < grid.end), None)

    def fill(self, first: int, tokens: list[int], rows: Floats) -> None:
        """Puts the pictures into a pass, whose `tokens` and input `rows` start at slot `first`."""
        for placement, encoding in self._held.items():
            for index, grid in enumerate(placement.grids):
                start, end = max(grid.start, first), min(grid.end, first + len(tokens))
                if start < end:
                    vectors = encoding.tiles.result()[index]
                    rows[start - first : end - first] = vectors[start - grid.start : end - grid.start]
                    tokens[start - first : end - first] = [self._pictures.fed_token] * (end - start)

    def wait(self, seconds: float) -> None:
        """Waits, for at most this long, until the next picture is ready."""
        wait([encoding.tiles for encoding in islice(self._held.values(), 1)], seconds)

    def release(self) -> None:
        while self._held:
            self._pictures.encoder.release(self._held.popitem()[1])
