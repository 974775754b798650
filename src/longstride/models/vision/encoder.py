"""What every vision encoder provides: a picture's place in a prompt, its tiles, and the pass over one tile.

All that is computed here feeds the answer. So NumPy only moves numbers, or applies one exactly rounded
operation at a time.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from longstride.checkpoints import Config, Tensor
from longstride.checkpoints.tensor import DerivedTensor
from longstride.errors import ModelError
from longstride.graph import Activation, Value, Weights
from longstride.graph.vision import VisionGraph
from longstride.models import settings
from longstride.pictures import Filter, Pixels, resize

Floats: TypeAlias = NDArray[np.float32]
T = TypeVar("T")

# The program's inputs, with a row for each patch, and its output, with a row for each of the tile's tokens.
PATCHES, POSITIONS, VECTORS = "patches", "positions", "vectors"
ROW, COLUMN = 1, 2  # a grid's axes, as `Graph.rotations` numbers them
MAX_PATCHES = 1 << 15  # the most rows that a pass can have


class Markers(NamedTuple, Generic[T]):
    """The tokens that open a picture, that stand in each of its slots, and that close it."""

    opening: T
    slot: T
    closing: T


class Layout(NamedTuple):
    """A picture's part of a prompt."""

    text: str  # with one slot token for each tile
    shapes: list[tuple[int, int]]  # each tile's rows and columns of tokens


@dataclass(frozen=True)
class Tower:
    """The sizes of a vision transformer."""

    hidden: int
    layers: int
    heads: int
    intermediate: int
    epsilon: float

    @classmethod
    def read(cls, config: Config, usual: "Tower", *, epsilon: str = "layer_norm_eps") -> "Tower":
        """Reads a `vision_config`, from which transformers may leave out the `usual` values."""
        tower = cls(
            config.integer("hidden_size", usual.hidden),
            settings.layer_count(config, config.integer("depth", usual.layers)),
            config.integer("num_attention_heads", config.integer("num_heads", usual.heads)),
            config.integer("intermediate_size", usual.intermediate),
            config.number(epsilon, usual.epsilon),
        )
        settings.require_activation(config, "hidden_act", ["gelu_pytorch_tanh"])
        if tower.hidden % tower.heads and "head_dim" not in config:
            raise ModelError(f"{config.source}: {tower.heads} heads cannot share a width of {tower.hidden}.")
        return tower

    @property
    def head_size(self) -> int:
        return self.hidden // self.heads

    def feed_forward(self, g: VisionGraph, x: Value, norm: str, up: str, down: str) -> Value:
        """Records the second half of a pre-norm layer."""
        (inner,) = g.norm_and_project(x, norm, self.epsilon, {up: self.intermediate})
        return g.add(x, g.project(g.activate(inner, Activation.gelu_tanh), down, self.hidden))


@dataclass(frozen=True, kw_only=True)
class VisionEncoder(ABC):
    """An encoder, as its configs describe it. Its `repr` goes into cache keys, so it has every setting."""

    markers: ClassVar[Markers[str]]
    marker_keys: ClassVar[Markers[str]]  # in the config, for a tokenizer that spells them another way

    patch: int  # pixels on a side
    merge: int  # patches on a side of the square that becomes one token
    mean: tuple[float, ...]
    deviation: tuple[float, ...]
    fed_token: int | None = None  # that a picture's rows look up per-layer inputs by, if not the slot token

    @property
    @abstractmethod
    def max_tokens(self) -> int:
        """The most tokens that one tile gives."""

    @abstractmethod
    def layout(self, height: int, width: int, markers: Markers[str]) -> Layout: ...

    @abstractmethod
    def tiles(self, pixels: Pixels) -> list[Pixels]:
        """Resizes a picture and cuts it up, as `layout` has said."""

    @abstractmethod
    def record(self, g: VisionGraph, patches: Value, width: int) -> Value:
        """Records the pass from patches, each by row, column and channel, to the model's `width`."""

    @abstractmethod
    def position_table(self, weights: Weights) -> Tensor:
        """Returns the learned positions, which are read when the encoder is loaded."""

    def positions(self, table: Floats, rows: int, columns: int) -> Floats:
        """Returns the input POSITIONS for a grid of patches."""
        return table

    @property
    def max_patches(self) -> int:
        return self.max_tokens * self.merge**2

    def inputs(self, tile: Pixels, table: Floats) -> tuple[tuple[int, int], dict[str, Floats]]:
        """Returns a tile's rows and columns of patches, and the program's inputs."""
        size = self.patch
        rows, columns = len(tile) // size, tile.shape[1] // size
        squares = tile[: rows * size, : columns * size].reshape(rows, size, columns, size, 3).swapaxes(1, 2)
        patches = np.empty(squares.shape, np.float32)
        for channel, levels in enumerate(self._levels):
            patches[..., channel] = levels[squares[..., channel]]
        return (rows, columns), {PATCHES: patches, POSITIONS: self.positions(table, rows, columns)}

    @cached_property
    def _levels(self) -> list[Floats]:
        """What each byte of each channel becomes."""
        pairs = zip(self.mean, self.deviation, strict=True)
        return [((np.arange(256) / 255 - mean) / deviation).astype(np.float32) for mean, deviation in pairs]

    def embed_patches(
        self, g: VisionGraph, patches: Value, kernel: Tensor, bias: str, squash: Callable[[Floats], Floats]
    ) -> Value:
        """Applies a convolution whose stride is its size. `squash` makes it [out, channel, row, column]."""
        hidden = kernel.shape[0]
        matrix = DerivedTensor(
            kernel.name, (hidden, patches.width), (kernel,), lambda w: squash(w).transpose(0, 2, 3, 1)
        )
        x = g.shift_columns(g.multiply(patches, matrix), g.weights.vector(bias, hidden))
        return g.add(x, g.input(POSITIONS, hidden))


@dataclass(frozen=True, kw_only=True)
class SingleTileEncoder(VisionEncoder, ABC):
    """An encoder that takes a picture whole, in about its own shape."""

    @abstractmethod
    def _grid(self, height: int, width: int) -> tuple[int, int]:
        """Returns the rows and columns of tokens for a picture of this size."""

    def layout(self, height: int, width: int, markers: Markers[str]) -> Layout:
        return Layout("".join(markers), [self._grid(height, width)])

    def tiles(self, pixels: Pixels) -> list[Pixels]:
        (rows, columns), square = self._grid(*pixels.shape[:2]), self.patch * self.merge
        return [resize(pixels, rows * square, columns * square, Filter.bicubic)]


def read_normalization(processor: Config) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Returns each channel's mean and deviation, for pixels from 0 to 1."""
    if not processor.flag("do_normalize", True):
        return (0.0,) * 3, (1.0,) * 3
    mean, deviation = (tuple(processor.numbers(key, 3) or (0.5,) * 3) for key in ("image_mean", "image_std"))
    return mean, deviation


def exact_root(config: Config, count: int, what: str) -> int:
    if math.isqrt(count) ** 2 != count:
        raise ModelError(f"{config.source}: {count} {what} do not make a square.")
    return math.isqrt(count)
