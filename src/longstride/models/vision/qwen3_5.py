"""Qwen3.5's encoder: one tile at nearly the picture's own size, with rotary positions by row and column."""

import math
from dataclasses import dataclass

import numpy as np

from longstride.checkpoints import Config, Tensor
from longstride.errors import ModelError
from longstride.graph import Activation, Value, Weights
from longstride.graph.vision import VisionGraph
from longstride.models.rope import scaled_rope
from longstride.models.vision.encoder import (
    COLUMN,
    ROW,
    Floats,
    Markers,
    SingleTileEncoder,
    Tower,
    exact_root,
    read_normalization,
)

# The publisher allows 16,384, but attention's time grows with the square. A 1920 x 1080 screen stays whole.
MAX_TOKENS = 2048


@dataclass(frozen=True, kw_only=True)
class Qwen35(SingleTileEncoder):
    markers = Markers("<|vision_start|>", "<|image_pad|>", "<|vision_end|>")
    marker_keys = Markers("vision_start_token_id", "image_token_id", "vision_end_token_id")

    tower: Tower
    frames: int  # that a patch spans in a video. A picture is repeated in each
    table_side: int
    theta: float
    min_pixels: int
    max_pixels: int

    @property
    def max_tokens(self) -> int:
        return max(1, self.max_pixels // (self.patch * self.merge) ** 2)

    def position_table(self, weights: Weights) -> Tensor:
        return weights.tensor("visual.pos_embed.weight", self.table_side**2, self.tower.hidden)

    def positions(self, table: Floats, rows: int, columns: int) -> Floats:
        square = table.reshape(self.table_side, self.table_side, -1)
        return _stretched(_stretched(square.swapaxes(0, 1), columns).swapaxes(0, 1), rows)

    def record(self, g: VisionGraph, patches: Value, width: int) -> Value:
        tower, hidden, size = self.tower, self.tower.hidden, self.tower.head_size
        shape = hidden, 3, self.frames, self.patch, self.patch
        kernel = g.weights.tensor("visual.patch_embed.proj.weight", *shape)
        x = self.embed_patches(
            g,
            patches,
            kernel,
            "visual.patch_embed.proj.bias",
            lambda w: np.add.accumulate(w, axis=2)[:, :, -1],
        )
        frequencies = scaled_rope(Config({}, g.weights.model), self.theta, size // 2, 1).frequencies
        rotations = g.axial_rotations(frequencies, (ROW, COLUMN))
        for index in range(tower.layers):
            layer = f"visual.blocks.{index}."
            (qkv,) = g.norm_and_project(x, f"{layer}norm1", tower.epsilon, {f"{layer}attn.qkv": 3 * hidden})
            q, k = (g.rotate(qkv.columns(at, hidden), rotations, size) for at in (0, hidden))
            mixed = g.attend_tile(q, k, qkv.columns(2 * hidden, hidden), size, 1 / math.sqrt(size))
            x = g.add(x, g.project(mixed, f"{layer}attn.proj", hidden))
            x = tower.feed_forward(g, x, f"{layer}norm2", f"{layer}mlp.linear_fc1", f"{layer}mlp.linear_fc2")
        x = g.merge(g.layer_norm(x, "visual.merger.norm", tower.epsilon), self.merge)
        x = g.activate(g.project(x, "visual.merger.linear_fc1", x.width), Activation.gelu)
        return g.project(x, "visual.merger.linear_fc2", width)

    def _grid(self, height: int, width: int) -> tuple[int, int]:
        square, sides = self.patch * self.merge, (height, width)
        rows, columns = (round(side / square) for side in sides)
        if rows * columns * square**2 > self.max_pixels:
            shrink = math.sqrt(height * width / self.max_pixels)
            rows, columns = (max(1, math.floor(side / shrink / square)) for side in sides)
        elif rows * columns * square**2 < self.min_pixels:
            growth = math.sqrt(self.min_pixels / (height * width))
            rows, columns = (math.ceil(side * growth / square) for side in sides)
        while rows * columns > self.max_tokens:  # rounding up has taken a thin strip past the limit
            rows, columns = (rows - 1, columns) if rows > columns else (rows, columns - 1)
        return rows, columns


def _stretched(table: Floats, count: int) -> Floats:
    """Interpolates linearly along the first axis, so that the first and last entries stay in place."""
    places = np.arange(count) * (len(table) - 1) / max(count - 1, 1)
    before = places.astype(np.intp)
    share = (places - before).astype(np.float32)[:, None, None]
    stretched: Floats = table[before] * (1 - share) + table[np.minimum(before + 1, len(table) - 1)] * share
    return stretched


def read(outer: Config, processor: Config) -> Qwen35:
    config, (mean, deviation) = outer.section("vision_config"), read_normalization(processor)
    if config.integers("deepstack_visual_indexes"):
        raise ModelError(f"{config.source}: 'deepstack_visual_indexes' is not supported.")
    patch, merge = config.integer("patch_size", 16), config.integer("spatial_merge_size", 2)
    area = processor.section("size")  # its keys speak of edges, and count pixels
    most = processor.integer("max_pixels", area.integer("longest_edge", 1 << 24))
    return Qwen35(
        tower=Tower.read(config, Tower(1152, 27, 16, 4304, 1e-6)),
        patch=patch,
        merge=merge,
        mean=mean,
        deviation=deviation,
        frames=config.integer("temporal_patch_size", 2),
        table_side=exact_root(config, config.integer("num_position_embeddings", 2304), "learned positions"),
        theta=config.section("rope_parameters").number("rope_theta", 10_000.0, minimum=2),
        min_pixels=processor.integer("min_pixels", area.integer("shortest_edge", 1 << 16)),
        max_pixels=min(most, MAX_TOKENS * (patch * merge) ** 2),
    )
