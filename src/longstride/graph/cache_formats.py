"""Chooses each cache layer's format, from the weights alone.

Rounding a key or a query to 8 bits disturbs a score in proportion to the product of their sizes. The kernels
spread outliers over a head, which does not make them smaller: a bias or a norm's weight in the hundreds, as
in the first layer of some Qwen models, would drown the rest of the head. Such a layer keeps f16.
"""

import math

import numpy as np
from numpy.typing import NDArray

from longstride._native import KvFormat
from longstride.graph.cache_layout import CacheLayer
from longstride.graph.ops import Buffer, Op, Value
from longstride.graph.recorder import Graph

# The limit on a head's expected score, for a query and a key that are unrelated. Rounding costs 1.1% of it.
MAX_Q8_SCORE = 8.0


def choose_formats(graph: Graph, wanted: KvFormat) -> None:
    """Gives every layer the `wanted` format, but for those whose scores are too large for q8."""
    for layer in graph.layout.layers.values():
        layer.format = wanted
    for layer, score in expected_scores(graph).items():
        if score > MAX_Q8_SCORE:
            layer.format = KvFormat.f16


def expected_scores(graph: Graph) -> dict[CacheLayer, float]:
    """The deviation of a score in each layer's worst head, if products and norms gave numbers of size one."""
    writers = _writers(graph)
    keys: dict[CacheLayer, Value] = {}
    scores: dict[CacheLayer, float] = {}
    for op in graph.ops:
        match op.kind, op.arguments:
            case "store_kv", (Value() as x, _, CacheLayer() as layer):
                keys[layer] = x
            case "attend", (Value() as x, CacheLayer() as layer, _, float() | int() as scale, *_):
                score = _worst_score(writers, x, keys[layer], layer.head_size, scale)
                scores[layer] = max(scores.get(layer, 0), score)
    return scores


def expected_score(graph: Graph, queries: Value, keys: Value, head_size: int, scale: float) -> float:
    """The same for one attention that is about to be recorded."""
    return _worst_score(_writers(graph), queries, keys, head_size, scale)


def _writers(graph: Graph) -> dict[Buffer, Op]:
    return {op.arguments[-1].buffer: op for op in graph.ops if isinstance(op.arguments[-1], Value)}


def _worst_score(writers: dict[Buffer, Op], queries: Value, keys: Value, size: int, scale: float) -> float:
    query_sizes, key_sizes = (_head_sizes(_squares(x, writers), size) for x in (queries, keys))
    group = len(query_sizes) // len(key_sizes)
    return (
        max(query * key_sizes[head // group] for head, query in enumerate(query_sizes))
        * scale
        * math.sqrt(size)
    )


def _squares(x: Value, writers: dict[Buffer, Op]) -> NDArray[np.float64]:
    """The expected square of each column, from the bias or the norm that it last went through."""
    op, squares = writers.get(x.buffer), np.ones(x.buffer.width)
    match (op.kind, op.arguments) if op else None:
        case "linear", (_, _, np.ndarray() as biases, _) if len(biases):
            squares += biases.astype(np.float64) ** 2
        case "rms_norm", (_, np.ndarray() as weights, _, _):
            squares = np.resize(weights.astype(np.float64) ** 2, x.buffer.width)
        case "rotate" | "narrow" | "scale_by_position", (Value() as source, *_):
            squares = _squares(source, writers)  # a rotation keeps each head's sum
    return squares[x.start : x.start + x.width]


def _head_sizes(squares: NDArray[np.float64], size: int) -> list[float]:
    # An exact sum, since the choice must be the same on every machine.
    return [math.sqrt(math.fsum(head) / size) for head in squares.reshape(-1, size).tolist()]
