"""The head that `train-head` makes: one decoder layer from a token and the state before it to the next state.

It borrows the model's embedding and output matrices, and lies in the model's cache as Qwen3.5's head does.
Its folder is a stored format: a change to this maths needs a new `FORMAT`, and must still read the old.
"""

import math
from dataclasses import asdict, dataclass

import numpy as np

from longstride.checkpoints import Config
from longstride.errors import ModelError
from longstride.graph import Gate, Graph, Value, Weights
from longstride.models import settings
from longstride.models.protocols import Architecture
from longstride.models.rope import scaled_rope

MODEL_TYPE = "longstride_head"
FORMAT = 1
UNFINISHED = "unfinished"  # the folder, inside a head's, of a run that has yet to end
EPSILON = 1e-6

_LAYER, _STATES = "head.layer", "head.states"


@dataclass(frozen=True)
class HeadShape:
    """Named as in config.json."""

    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    rope_theta: int
    sliding_window: int  # it is trained on short texts, so it looks no further back than those reach

    @property
    def frequencies(self) -> list[float]:
        return scaled_rope(Config({}, "A trained head"), self.rope_theta, self.head_dim, 1).frequencies


@dataclass(frozen=True)
class TrainedHead:
    shape: HeadShape
    own: Weights
    shortlist: list[int]
    target: Architecture
    target_weights: Weights
    reads_every_row: bool = True

    def follow(self, g: Graph, states: Value) -> None:
        g.remember(_STATES, states)
        self._store_keys(g)

    def logits(self, g: Graph) -> Value:
        shape, size = self.shape, self.shape.head_dim
        x, normed, rotations = self._store_keys(g)
        (q,) = g.linear(g.wanted_rows(normed), "", q_proj=shape.num_attention_heads * size)
        queries = g.rotate(q, rotations, size)
        mixed = g.attend(_LAYER, queries, 1 / math.sqrt(size), shape.sliding_window, first=1, keep_all=True)
        x = g.add(x, *g.linear(mixed, "", o_proj=shape.hidden_size))
        x = g.add(x, g.mlp(g.rms_norm(x, "mlp_norm", EPSILON), "mlp", shape.intermediate_size, Gate.silu))
        x = g.rms_norm(x, "output_norm", EPSILON)
        g.remember(_STATES, x)
        with g.reading(self.target_weights):
            return g.logits(x, self.target.vocabulary, tied=self.target.tied_head, listed=self.shortlist)

    def _store_keys(self, g: Graph) -> tuple[Value, Value, Value]:
        """Returns the layer's input, that normed, and the rotations."""
        shape, size = self.shape, self.shape.head_dim
        with g.reading(self.target_weights):
            embedded = g.embed("model.embed_tokens", self.target.vocabulary, self.target.hidden)
        with g.reading(self.own):
            token = g.rms_norm(embedded, "token_norm", EPSILON)
            state = g.rms_norm(g.previous(_STATES), "state_norm", EPSILON)
            (x,) = g.linear(g.concatenate(token, state), "", bias=True, fc=shape.hidden_size)
            normed, width = g.rms_norm(x, "attention_norm", EPSILON), shape.num_key_value_heads * size
            k, v = g.linear(normed, "", k_proj=width, v_proj=width)
        rotations = g.rotations(shape.frequencies, 1.0)
        g.cache(_LAYER, g.rotate(k, rotations, size), v, size)
        return x, normed, rotations


def describe(shape: HeadShape, shortlist_size: int, target: str, fingerprint: str) -> dict[str, object]:
    """What config.json must hold."""
    return {
        "model_type": MODEL_TYPE,
        "format": FORMAT,
        "target": {"name": target, "fingerprint": fingerprint},
        **asdict(shape),
        "shortlist_size": shortlist_size,
    }


def check(config: Config, name: str, target_weights: Weights) -> None:
    """`name` is the head's, for errors."""
    if (found := config.integer("format")) != FORMAT:
        raise ModelError(
            f"{name} is a head of format {found}, and this release reads format {FORMAT}. Upgrade Longstride."
        )
    trained_for = config.section("target")
    if trained_for.text("fingerprint") != target_weights.fingerprint():
        raise ModelError(
            f"{name} cannot draft for {target_weights.model}: it was trained for {trained_for.text('name')}, "
            "whose weights were different. Train one for this model with `longstride train-head`."
        )


def read(config: Config, own: Weights, target: Architecture, target_weights: Weights) -> TrainedHead:
    shape = HeadShape(**{key: config.integer(key) for key in HeadShape.__dataclass_fields__})
    settings.require_shared_heads(config, shape.num_attention_heads, shape.num_key_value_heads)
    if shape.hidden_size != target.hidden:
        raise ModelError(f"{config.source}: 'hidden_size' must be the model's own, {target.hidden}.")
    shortlist = own.vector("shortlist", config.integer("shortlist_size"))
    if shortlist.min() < 0 or shortlist.max() >= target.vocabulary:
        raise ModelError(f"{own.model}: 'shortlist' names a token that the model lacks.")
    return TrainedHead(shape, own, shortlist.astype(np.intp).tolist(), target, target_weights)
