"""A decoder-only language model: an embedding, a stack of blocks, a final norm and an output head."""

from collections.abc import Callable, Container
from dataclasses import dataclass, replace
from typing import Any, Self

from longstride.graph import Graph, Value
from longstride.models.block import Attention, Block, Norm

FINAL_NORM = "model.norm"


@dataclass(frozen=True)
class Decoder:
    """An architecture, as its config describes it. Its methods record ops, once, at load."""

    vocabulary: int
    hidden: int
    blocks: list[Block]
    norm: Norm
    max_positions: int
    tied_head: bool
    final_norm: str = FINAL_NORM  # the name of its weight
    embedding_scale: float | None = None
    logit_scale: float | None = None  # applied to the final states, so that heads learn from what is scored
    logit_cap: float | None = None
    shared_layers: int = 0  # the last ones, which read the keys and values of earlier layers
    two_way: bool = False  # its attention sees later tokens too, so it can only encode

    def embed(self, g: Graph) -> Value:
        x = g.embed("model.embed_tokens", self.vocabulary, self.hidden)
        return g.with_pictures(g.scale(x, self.embedding_scale) if self.embedding_scale else x)

    def layer_ending(self, g: Graph, embedded: Value) -> Callable[[Value, int], Value]:
        """Returns what a family adds after each block, as a function of the block's output and index."""
        return lambda x, _: x

    def states(self, g: Graph, x: Value, *, every_row: bool) -> Value:
        """Takes embeddings to the states after the final norm: the wanted rows', unless `every_row`."""
        finish = self.layer_ending(g, x)
        last_cached = len(self.blocks) - self.shared_layers - 1  # after it, unwanted rows have no use
        for index, block in enumerate(self.blocks):
            name = f"model.layers.{index}"
            x = finish(block(g, x, f"{name}.", index >= last_cached and not every_row), index)
            g.hidden_states[name] = x
        x = self.norm(g, x, self.final_norm)
        x = g.hidden_states[FINAL_NORM] = g.scale(x, self.logit_scale) if self.logit_scale else x
        return x

    def logits(self, g: Graph, states: Value, common: int | None = None) -> Value:
        logits = g.logits(states, self.vocabulary, tied=self.tied_head, common=common)
        return g.soft_cap(logits, self.logit_cap) if self.logit_cap else logits

    @property
    def attentions(self) -> dict[int, Attention]:
        """The attention of each layer that has one, by the layer's index."""
        parts = (block.attention for block in self.blocks)
        return {index: part for index, part in enumerate(parts) if isinstance(part, Attention)}

    def with_blocks(self, layers: Container[int] | None = None, **changes: Any) -> Self:
        """Returns a copy with these fields of `Block` changed, in some layers or in all."""
        blocks = [
            replace(block, **changes) if layers is None or index in layers else block
            for index, block in enumerate(self.blocks)
        ]
        return replace(self, blocks=blocks)

    def with_attention(self, layers: Container[int] | None = None, **changes: Any) -> Self:
        """Returns a copy with these fields of `Attention` changed, in some layers or in all."""
        blocks = list(self.blocks)
        for index, attention in self.attentions.items():
            if layers is None or index in layers:
                blocks[index] = replace(blocks[index], attention=replace(attention, **changes))
        return replace(self, blocks=blocks)
