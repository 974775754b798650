"""MPNet: RoBERTa with no token types, whose attention has a bias by distance that all layers share."""

from bisect import bisect_right
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from longstride.checkpoints import Config
from longstride.graph import EncoderGraph
from longstride.models import bert
from longstride.models.encoder import Encoder, Names

_NAMES = Names(
    qkv=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
    attention_output="attention.attn.o",
    attention_norm="attention.LayerNorm",
)
# The distance at which each bucket starts: one each up to 8, and then 8 * sqrt(2) ** n, rounded up.
_BUCKET_STARTS = (*range(9), 12, 16, 23, 32, 46, 64, 91)


def read(config: Config) -> Encoder:
    model = bert.counting_from(bert.read(config), padding_token=1)
    return replace(model, names=_NAMES, token_types=0, attention_bias=_bias)


def _bias(g: EncoderGraph, model: Encoder) -> NDArray[np.float32]:
    each_way = len(_BUCKET_STARTS)  # the second half is for keys that follow the query
    table = g.weights.vector("encoder.relative_attention_bias.weight", 2 * each_way, model.heads)
    offsets = range(1 - model.max_positions, model.max_positions)
    buckets = [bisect_right(_BUCKET_STARTS, abs(offset)) - 1 + each_way * (offset < 0) for offset in offsets]
    return np.ascontiguousarray(table[buckets].T)
