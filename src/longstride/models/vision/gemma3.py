"""Gemma 3's encoder: SigLIP on the picture squashed to a square, and the mean of each square of patches."""

from dataclasses import dataclass

from longstride.checkpoints import Config
from longstride.checkpoints.tensor import TransposedTensor
from longstride.graph import Value
from longstride.graph.vision import VisionGraph
from longstride.models.vision.encoder import Layout, Markers, Tower, exact_root, read_normalization
from longstride.models.vision.siglip import Siglip
from longstride.pictures import Filter, Pixels, resize


@dataclass(frozen=True, kw_only=True)
class Gemma3(Siglip):
    markers = Markers("<start_of_image>", "<image_soft_token>", "<end_of_image>")
    marker_keys = Markers("boi_token_index", "image_token_index", "eoi_token_index")
    prefix = "vision_tower."

    def layout(self, height: int, width: int, markers: Markers[str]) -> Layout:
        return Layout(f"\n\n{''.join(markers)}\n\n", [(self.side, self.side)])

    def tiles(self, pixels: Pixels) -> list[Pixels]:
        return [resize(pixels, self.size, self.size, Filter.bilinear)]

    def record(self, g: VisionGraph, patches: Value, width: int) -> Value:
        x = g.merge(self.states(g, patches), self.merge, mean=True)
        x = g.rms_norm(x, "multi_modal_projector.mm_soft_emb_norm", self.tower.epsilon, plus=1)
        stored = g.weights.tensor("multi_modal_projector.mm_input_projection_weight", x.width, width)
        return g.multiply(x, TransposedTensor.of(stored))


def read(outer: Config, processor: Config) -> Gemma3:
    config, (mean, deviation) = outer.section("vision_config"), read_normalization(processor)
    size, patch = config.integer("image_size", 224), config.integer("patch_size", 16)
    side = exact_root(outer, outer.integer("mm_tokens_per_image", 256), "tokens of a picture")
    return Gemma3(
        tower=Tower.read(config, Tower(768, 12, 12, 3072, 1e-6)),
        size=size,
        patch=patch,
        merge=max(1, size // patch // side),
        mean=mean,
        deviation=deviation,
    )
