"""The head that `train-head` makes: one decoder layer from a token and the state before it to the next state.

It borrows the model's embedding and output matrices, and lies in the model's cache as Qwen3.5's head does.
Its folder is a stored format: a change to this maths needs a new `FORMAT`, and must still read the old.
"""

from dataclasses import asdict, dataclass

import numpy as np

from longstride.checkpoints import Config
from longstride.errors import ModelError
from longstride.graph import Graph, Value, Weights
from longstride.models import settings
from longstride.models.block import Attention, Block, Mlp, Norm
from longstride.models.decoder import Decoder
from longstride.models.rope import Rope, scaled_rope

MODEL_TYPE = "longstride_head"
FORMAT = 1
UNFINISHED = "unfinished"  # the folder, inside a head's, of a run that has yet to end
EPSILON = 1e-6

_STATES = "head.states"


@dataclass(frozen=True)
class HeadShape:
    """The sizes of a head, named as in its config.json."""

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

    @property
    def block(self) -> Block:
        sizes = self.num_attention_heads, self.num_key_value_heads, self.head_dim
        attention = Attention(
            *sizes, Rope(self.frequencies), self.sliding_window, fused=False, first=1, keep_all=True, name=""
        )
        return Block(attention, Mlp(self.intermediate_size), Norm(EPSILON), ("attention_norm", "mlp_norm"))


@dataclass(frozen=True)
class TrainedHead:
    shape: HeadShape
    own: Weights
    shortlist: list[int]
    target: Decoder
    target_weights: Weights
    reads_every_row: bool = True

    def follow(self, g: Graph, states: Value) -> None:
        g.remember(_STATES, states)
        with g.reading(self.own):
            self.shape.block.store(g, self._input(g), "")

    def logits(self, g: Graph) -> Value:
        x = g.rms_norm(self.shape.block(g, self._input(g), "", narrow=True), "output_norm", EPSILON)
        g.remember(_STATES, x)
        with g.reading(self.target_weights):
            return g.logits(x, self.target.vocabulary, tied=self.target.tied_head, listed=self.shortlist)

    def _input(self, g: Graph) -> Value:
        with g.reading(self.target_weights):
            embedded = g.embed("model.embed_tokens", self.target.vocabulary, self.target.hidden)
        token = g.rms_norm(embedded, "token_norm", EPSILON)
        state = g.rms_norm(g.previous(_STATES), "state_norm", EPSILON)
        return g.linear(g.concatenate(token, state), "", bias=True, fc=self.shape.hidden_size)[0]


def describe(shape: HeadShape, shortlist_size: int, target: str, fingerprint: str) -> dict[str, object]:
    """Returns what a head's config.json must hold."""
    return {
        "model_type": MODEL_TYPE,
        "format": FORMAT,
        "target": {"name": target, "fingerprint": fingerprint},
        **asdict(shape),
        "shortlist_size": shortlist_size,
    }


def check(config: Config, name: str, target_weights: Weights) -> None:
    """Refuses a head of another format, or for other weights. `name` is the head's, for errors."""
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


def read(config: Config, own: Weights, target: Decoder, target_weights: Weights) -> TrainedHead:
    shape = HeadShape(**{key: config.integer(key) for key in HeadShape.__dataclass_fields__})
    settings.require_shared_heads(config, shape.num_attention_heads, shape.num_key_value_heads)
    if shape.hidden_size != target.hidden:
        raise ModelError(f"{config.source}: 'hidden_size' must be the model's own, {target.hidden}.")
    shortlist = own.vector("shortlist", config.integer("shortlist_size"))
    if shortlist.min() < 0 or shortlist.max() >= target.vocabulary:
        raise ModelError(f"{own.model}: 'shortlist' names a token that the model lacks.")
    return TrainedHead(shape, own, shortlist.astype(np.intp).tolist(), target, target_weights)
