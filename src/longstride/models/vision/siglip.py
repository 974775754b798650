"""SigLIP's vision transformer, which takes square tiles of one size. SmolVLM and Gemma 3 are built on it."""

import math
from abc import ABC
from dataclasses import dataclass
from typing import ClassVar

from longstride.checkpoints import Tensor
from longstride.graph import Value, Weights
from longstride.graph.vision import VisionGraph
from longstride.models.vision.encoder import Tower, VisionEncoder


@dataclass(frozen=True, kw_only=True)
class Siglip(VisionEncoder, ABC):
    prefix: ClassVar[str]  # of its tensors' names

    tower: Tower
    size: int  # pixels on a tile's side

    @property
    def side(self) -> int:
        """The tokens on a tile's side."""
        return self.size // self.patch // self.merge

    @property
    def max_tokens(self) -> int:
        return self.side**2

    @property
    def max_patches(self) -> int:
        return (self.size // self.patch) ** 2

    def position_table(self, weights: Weights) -> Tensor:
        name = f"{self.prefix}embeddings.position_embedding.weight"
        return weights.tensor(name, self.max_patches, self.tower.hidden)

    def states(self, g: VisionGraph, patches: Value) -> Value:
        tower, name = self.tower, f"{self.prefix}embeddings.patch_embedding"
        kernel = g.weights.tensor(f"{name}.weight", tower.hidden, 3, self.patch, self.patch)
        x = self.embed_patches(g, patches, kernel, f"{name}.bias", lambda weights: weights)
        for index in range(tower.layers):
            layer = f"{self.prefix}encoder.layers.{index}."
            widths = {f"{layer}self_attn.{part}_proj": tower.hidden for part in "qkv"}
            q, k, v = g.norm_and_project(x, f"{layer}layer_norm1", tower.epsilon, widths)
            mixed = g.attend_tile(q, k, v, tower.head_size, 1 / math.sqrt(tower.head_size))
            x = g.add(x, g.project(mixed, f"{layer}self_attn.out_proj", tower.hidden))
            x = tower.feed_forward(g, x, f"{layer}layer_norm2", f"{layer}mlp.fc1", f"{layer}mlp.fc2")
        return g.layer_norm(x, f"{self.prefix}post_layernorm", tower.epsilon)
