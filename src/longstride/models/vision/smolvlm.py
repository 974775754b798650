"""SmolVLM and Idefics3: SigLIP on each tile of an enlarged picture, and then on a small copy of the whole."""

from dataclasses import dataclass

from longstride.checkpoints import Config
from longstride.errors import ModelError
from longstride.graph import Value
from longstride.graph.vision import VisionGraph
from longstride.models.vision.encoder import Layout, Markers, Tower, read_normalization
from longstride.models.vision.siglip import Siglip
from longstride.pictures import Filter, Pixels, resize

_MAX_EDGE = 4096
_MAX_TILES_ACROSS = 6  # the tokenizer names no more rows or columns


@dataclass(frozen=True, kw_only=True)
class SmolVlm(Siglip):
    markers = Markers("<fake_token_around_image>", "<image>", "<fake_token_around_image>")
    marker_keys = Markers("", "image_token_id", "")
    prefix = "vision_model."

    longest_edge: int
    splits: bool

    def layout(self, height: int, width: int, markers: Markers[str]) -> Layout:
        rows, columns = self._tile_counts(height, width)
        lines = [
            "".join(f"{markers.opening}<row_{r + 1}_col_{c + 1}>{markers.slot}" for c in range(columns))
            + "\n"
            for r in range(rows)
        ]
        whole = f"{markers.opening}<global-img>{markers.slot}{markers.closing}"
        return Layout(
            "\n".join(["".join(lines), whole]) if rows else whole, [(self.side,) * 2] * (rows * columns + 1)
        )

    def tiles(self, pixels: Pixels) -> list[Pixels]:
        size, (rows, columns) = self.size, self._tile_counts(*pixels.shape[:2])
        pixels = resize(pixels, *self._scaled(*pixels.shape[:2]), Filter.lanczos)
        if rows:
            pixels = resize(pixels, rows * size, columns * size, Filter.lanczos)
        corners = [(row * size, column * size) for row in range(rows) for column in range(columns)]
        return [
            *(pixels[y : y + size, x : x + size] for y, x in corners),
            resize(pixels, size, size, Filter.lanczos),
        ]

    def record(self, g: VisionGraph, patches: Value, width: int) -> Value:
        merged = g.merge(self.states(g, patches), self.merge)
        return g.project(merged, "connector.modality_projection.proj", width, bias=False, precise=True)

    def _scaled(self, height: int, width: int) -> tuple[int, int]:
        """Takes the longer side to `longest_edge`, up or down, and the other to an even length."""
        height, width = _with_longer_side(height, width, self.longest_edge)
        if width >= height:
            return max(height + height % 2 * (height < width), 1), width
        return height, max(width + width % 2, 1)

    def _tile_counts(self, height: int, width: int) -> tuple[int, int]:
        """Returns the rows and columns of tiles, which are 0 for a picture that is only seen whole."""
        height, width = self._scaled(height, width)
        across = -(-max(height, width) // self.size)
        if across == 1 or not self.splits:
            return 0, 0
        rows, columns = (
            -(-side // self.size) for side in _with_longer_side(height, width, across * self.size)
        )
        return max(rows, 1), max(columns, 1)


def _with_longer_side(height: int, width: int, length: int) -> tuple[int, int]:
    ratio = width / height  # rounded as transformers rounds it, which can decide a count of tiles
    return (int(length / ratio), length) if width >= height else (length, int(length * ratio))


def read(outer: Config, processor: Config) -> SmolVlm:
    config, (mean, deviation) = outer.section("vision_config"), read_normalization(processor)
    size = config.integer("image_size", 224)
    edge = processor.section("size").integer("longest_edge", 4 * size)
    if edge > min(_MAX_EDGE, _MAX_TILES_ACROSS * size):
        raise ModelError(f"{processor.source}: a 'longest_edge' of {edge} makes too many tiles of {size}.")
    return SmolVlm(
        tower=Tower.read(config, Tower(1152, 12, 16, 3072, 1e-6)),
        size=size,
        patch=config.integer("patch_size", 32),
        merge=outer.integer("scale_factor", 2),
        mean=mean,
        deviation=deviation,
        longest_edge=edge,
        splits=processor.flag("do_image_splitting", True),
    )
