"""Records a whole embedder or reranker: a transformer's states, their pooling, and the layers after it."""

import math
from functools import partial, reduce

import numpy as np
from numpy.typing import NDArray

from longstride.checkpoints.pipeline import Pipeline
from longstride.errors import ModelError
from longstride.graph import Activation, EncoderGraph, Value
from longstride.models.decoder import Decoder
from longstride.models.encoder import Encoder

_TORCH_ACTIVATIONS = {
    "Identity": None,
    "Tanh": Activation.tanh,
    "Sigmoid": Activation.sigmoid,
    "GELU": Activation.gelu,
}


def pooling_weights(mode: str, length: int, skipped: int) -> NDArray[np.float32]:
    """Returns each token's weight in a mode of pooling, which is the input of that name.

    The first `skipped` tokens have none. Only exactly rounded operations are used, as these feed the answer.
    """
    weights, count = np.zeros(length, np.float32), length - skipped
    match mode:
        case "cls":
            weights[skipped] = 1
        case "lasttoken":
            weights[-1] = 1
        case "mean" | "max":
            weights[skipped:] = 1 / count
        case "mean_sqrt_len_tokens":
            weights[skipped:] = 1 / math.sqrt(count)
        case "weightedmean":
            places = np.arange(skipped + 1, length + 1)
            weights[skipped:] = places / places.sum()
    return weights


def record_vector(g: EncoderGraph, model: Encoder | Decoder, pipeline: Pipeline) -> Value:
    """Records the way from each span's tokens to one vector, which is not yet normalised."""
    x = _pooled(g, model, pipeline.pooling or ("mean",))
    for dense in pipeline.dense:
        x = g.project(x, f"{dense.path}.linear", dense.width, bias=dense.bias, precise=True)
        x = _activated(g, x, dense.activation)
    return x.columns(0, min(pipeline.dimensions or x.width, x.width))


def record_score(g: EncoderGraph, model: Encoder | Decoder, pipeline: Pipeline) -> Value:
    """Records the way from each span's tokens, which hold a query and a document, to one score."""
    if pipeline.pooling:
        score = record_vector(g, model, pipeline)
        if score.width != 1:
            raise ModelError(
                f"{g.weights.model} gives {score.width} scores for a pair. A reranker gives one."
            )
    elif isinstance(model, Encoder):
        is_bert = "classifier.weight" in g.weights
        dense, last = (
            ("pooler.dense", "classifier") if is_bert else ("classifier.dense", "classifier.out_proj")
        )
        x = g.project(_pooled(g, model, ("cls",)), dense, model.hidden, precise=True)
        score = g.project(g.activate(x, Activation.tanh), last, 1, precise=True)
    else:
        score = _log_odds(g, model, pipeline.answer_tokens)
    return _activated(g, score, pipeline.score_activation or "Sigmoid")


def _pooled(g: EncoderGraph, model: Encoder | Decoder, modes: tuple[str, ...]) -> Value:
    def pool(mode: str, x: Value) -> Value:
        return g.pool(x, g.input(mode, 1), maximum=mode == "max")

    if isinstance(model, Decoder):
        states = model.states(g, model.embed(g), every_row=modes != ("lasttoken",))
    else:
        states = model.states(g, partial(pool, modes[0]) if modes in (("cls",), ("lasttoken",)) else None)
    return states if states.buffer.narrowed else reduce(g.concatenate, (pool(mode, states) for mode in modes))


def _log_odds(g: EncoderGraph, model: Decoder, tokens: tuple[int, ...]) -> Value:
    """Records one token's logit less another's, from those two rows of the output head alone."""
    if max(tokens) >= model.vocabulary:
        raise ModelError(f"{g.weights.model} scores by token {max(tokens)}, which is outside its vocabulary.")
    name = "model.embed_tokens" if model.tied_head else "lm_head"
    head = g.weights.tensor(f"{name}.weight", model.vocabulary, model.hidden)
    logits = g.multiply(_pooled(g, model, ("lasttoken",)), head.rows(np.array(tokens)))
    return g.add(logits.columns(0, 1), g.scale(logits.columns(1, 1), -1))


def _activated(g: EncoderGraph, x: Value, torch_class: str) -> Value:
    if (name := torch_class.rpartition(".")[2]) not in _TORCH_ACTIVATIONS:
        raise ModelError(
            f"{g.weights.model} has the activation {name!r:.80}, which is not supported. "
            f"Longstride runs {', '.join(_TORCH_ACTIVATIONS)}."
        )
    function = _TORCH_ACTIVATIONS[name]
    return x if function is None else g.activate(x, function)
