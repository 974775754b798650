"""Gemma 4's encoders, which keep a picture's shape: a transformer like the text's, or in the 12B none."""

import math
from abc import ABC
from dataclasses import dataclass

import numpy as np

from longstride.checkpoints import Config, Tensor
from longstride.errors import ModelError
from longstride.graph import Gate, Value, Weights
from longstride.graph.vision import VisionGraph
from longstride.models import settings
from longstride.models.rope import scaled_rope
from longstride.models.vision.encoder import (
    COLUMN,
    POSITIONS,
    ROW,
    Floats,
    Markers,
    SingleTileEncoder,
    Tower,
)

_PROJECTION = "embed_vision.embedding_projection"


@dataclass(frozen=True, kw_only=True)
class _Gemma4(SingleTileEncoder, ABC):
    markers = Markers("<|image>", "<|image|>", "<image|>")
    marker_keys = Markers("boi_token_id", "image_token_id", "eoi_token_id")

    tokens: int  # that a picture's area is brought to
    table_size: int  # positions on each axis

    @property
    def max_tokens(self) -> int:
        return self.tokens

    def positions(self, table: Floats, rows: int, columns: int) -> Floats:
        by_column, by_row = np.split(table, 2)
        return by_column[None, :columns] + by_row[:rows, None]

    @property
    def _longest(self) -> int:
        """The most patches on a side."""
        return min(self.tokens, self.table_size // self.merge) * self.merge

    def _grid(self, height: int, width: int) -> tuple[int, int]:
        square = self.patch * self.merge
        factor = math.sqrt(self.tokens * square**2 / (height * width))
        rows, columns = (math.floor(factor * side / square) for side in (height, width))
        if not (rows and columns):  # a strip, of one token across
            rows, columns = max(height // width, 1), max(width // height, 1)
        return min(rows, self._longest // self.merge), min(columns, self._longest // self.merge)

    def _project(self, g: VisionGraph, x: Value, epsilon: float, width: int) -> Value:
        x = g.rms_norm(x, np.ones(x.width, np.float32), epsilon)
        return g.project(x, _PROJECTION, width, bias=False, precise=True)


@dataclass(frozen=True, kw_only=True)
class Gemma4(_Gemma4):
    tower: Tower
    kv_heads: int
    head_size: int
    theta: float
    clips: bool  # each linear layer's input and output are clamped
    standardizes: bool

    def position_table(self, weights: Weights) -> Tensor:
        name = "vision_tower.patch_embedder.position_embedding_table"
        used = np.arange(self._longest)
        table = weights.tensor(name, 2, self.table_size, self.tower.hidden)
        return table.rows(np.concatenate([used, self.table_size + used]))

    def record(self, g: VisionGraph, patches: Value, width: int) -> Value:
        hidden, epsilon = self.tower.hidden, self.tower.epsilon
        x = g.project(patches, "vision_tower.patch_embedder.input_proj", hidden, bias=False, precise=True)
        x = g.add(x, g.input(POSITIONS, hidden))
        for index in range(self.tower.layers):
            layer = f"vision_tower.encoder.layers.{index}."
            mixed = self._attend(g, g.rms_norm(x, f"{layer}input_layernorm", epsilon), f"{layer}self_attn.")
            x = g.add(x, g.rms_norm(mixed, f"{layer}post_attention_layernorm", epsilon))
            normed = g.rms_norm(x, f"{layer}pre_feedforward_layernorm", epsilon)
            gate, up = (
                self._linear(g, normed, f"{layer}mlp.{part}_proj", self.tower.intermediate)
                for part in ("gate", "up")
            )
            fed = self._linear(g, g.gated(gate, up, Gate.gelu), f"{layer}mlp.down_proj", hidden)
            x = g.add(x, g.rms_norm(fed, f"{layer}post_feedforward_layernorm", epsilon))
        x = g.scale(g.merge(x, self.merge, mean=True), math.sqrt(hidden))
        if self.standardizes:
            bias, scale = (g.weights.vector(f"vision_tower.std_{part}", hidden) for part in ("bias", "scale"))
            x = g.scale_columns(g.shift_columns(x, -bias), scale)
        return self._project(g, x, epsilon, width)

    def _attend(self, g: VisionGraph, x: Value, name: str) -> Value:
        size, epsilon = self.head_size, self.tower.epsilon
        # Each half of a head turns by itself, on its own axis. With the middle quarters swapped, in queries
        # and keys alike, those are the usual pairs of i and i + size / 2.
        order = np.arange(size).reshape(4, -1)[[0, 2, 1, 3]].ravel()
        frequencies = scaled_rope(Config({}, g.weights.model), self.theta, size // 2, 1).frequencies
        rotations = g.axial_rotations(frequencies, (COLUMN, ROW))

        def rotated(part: str, heads: int) -> Value:
            rows = (np.arange(heads)[:, None] * size + order).ravel()
            y = self._linear(g, x, f"{name}{part}_proj", heads * size, rows)
            y = g.rms_norm(y, g.weights.vector(f"{name}{part}_norm.weight", size)[order], epsilon)
            return g.rotate(y, rotations, size)

        q, k = rotated("q", self.tower.heads), rotated("k", self.kv_heads)
        v = self._linear(g, x, f"{name}v_proj", self.kv_heads * size)
        mixed = g.attend_tile(q, k, g.rms_norm(v, np.ones(size, np.float32), epsilon), size, 1.0)
        return self._linear(g, mixed, f"{name}o_proj", x.width)

    def _linear(
        self, g: VisionGraph, x: Value, name: str, width: int, rows: np.typing.NDArray[np.intp] | None = None
    ) -> Value:
        def clipped(y: Value, side: str) -> Value:
            if not self.clips:
                return y
            low, high = (_scalar(g.weights, f"{name}.{side}_{end}") for end in ("min", "max"))
            if not low <= high:
                raise ModelError(f"{g.weights.model}: '{name}.{side}_min' is not below its maximum.")
            return g.clamp(y, low, high)

        matrix = g.weights.tensor(f"{name}.linear.weight", width, x.width)
        y = g.multiply(clipped(x, "input"), matrix if rows is None else matrix.rows(rows), precise=False)
        return clipped(y, "output")


@dataclass(frozen=True, kw_only=True)
class Gemma4Unified(_Gemma4):
    """A token is one large patch, which passes through one linear layer and some norms."""

    hidden: int
    epsilon: float

    def position_table(self, weights: Weights) -> Tensor:
        used = 2 * np.arange(self._longest)  # the two axes' rows alternate
        table = weights.tensor("vision_embedder.pos_embedding", self.table_size, 2, self.hidden)
        return table.rows(np.concatenate([used, used + 1]))

    def record(self, g: VisionGraph, patches: Value, width: int) -> Value:
        x = g.layer_norm(patches, "vision_embedder.patch_ln1", 1e-5)
        x = g.project(x, "vision_embedder.patch_dense", self.hidden, precise=True)
        x = g.add(g.layer_norm(x, "vision_embedder.patch_ln2", 1e-5), g.input(POSITIONS, self.hidden))
        return self._project(g, g.layer_norm(x, "vision_embedder.pos_norm", 1e-5), self.epsilon, width)


def _scalar(weights: Weights, name: str) -> float:
    """Reads one number, which GGUF stores as a vector."""
    shape = (1,) if weights.checkpoint.tensor(name).shape else ()
    return weights.tensor(name, *shape).to_float32().item()


def read(outer: Config, processor: Config) -> Gemma4:
    config = outer.section("vision_config")
    settings.require_activation(config, "hidden_activation", ["gelu_pytorch_tanh"])
    tower = Tower.read(config, Tower(768, 16, 12, 3072, 1e-6), epsilon="rms_norm_eps")
    kv_heads, head_size = config.integer("num_key_value_heads", 12), config.integer("head_dim", 64)
    settings.require_shared_heads(config, tower.heads, kv_heads)
    return Gemma4(
        tower=tower,
        kv_heads=kv_heads,
        head_size=head_size,
        theta=config.section("rope_parameters").number("rope_theta", 100.0, minimum=2),
        clips=config.flag("use_clipped_linears", False),
        standardizes=config.flag("standardize", False),
        patch=config.integer("patch_size", 16),
        merge=config.integer("pooling_kernel_size", 3),
        mean=(0.5,) * 3,
        deviation=(0.5,) * 3,
        tokens=processor.integer("max_soft_tokens", 280),
        table_size=config.integer("position_embedding_size", 10240),
        fed_token=settings.text_config(outer).integer("pad_token_id", 0, minimum=0),
    )


def read_unified(outer: Config, processor: Config) -> Gemma4Unified:
    config = outer.section("vision_config")
    return Gemma4Unified(
        hidden=config.integer("mm_embed_dim", 3840),
        epsilon=config.number("rms_norm_eps", 1e-6),
        patch=config.integer("patch_size", 16) * config.integer("pooling_kernel_size", 3),
        merge=1,
        mean=(0.0,) * 3,
        deviation=(1.0,) * 3,
        tokens=processor.integer("max_soft_tokens", 280),
        table_size=config.integer("mm_posemb_size", 1120),
    )
