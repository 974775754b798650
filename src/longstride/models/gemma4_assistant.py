"""Gemma 4's assistant: a few layers of queries over the model's own keys and values, with no cache."""

from dataclasses import dataclass, replace

import numpy as np

from longstride.checkpoints import Config
from longstride.errors import ModelError
from longstride.graph import Graph, Value, Weights
from longstride.models import gemma4, settings
from longstride.models.decoder import Decoder

_STATES = "assistant.states"


@dataclass(frozen=True)
class Assistant:
    own: Decoder
    target: Decoder
    target_weights: Weights
    clusters: tuple[int, int] | None  # how many the vocabulary has, and how many are scored
    reads_every_row: bool = False

    def follow(self, g: Graph, states: Value) -> None:
        g.remember(_STATES, states)

    def logits(self, g: Graph) -> Value:
        own, target = self.own, self.target
        with g.reading(self.target_weights):
            x = g.concatenate(target.embed(g), g.previous(_STATES))
        (x,) = g.linear(x, "", pre_projection=own.hidden)
        x = g.wanted_rows(own.states(g, x, every_row=True))
        g.remember(_STATES, *g.linear(x, "", post_projection=target.hidden))
        return self._score(g, x)

    def _score(self, g: Graph, x: Value) -> Value:
        vocabulary, weights = self.own.vocabulary, g.weights
        if not self.own.tied_head:
            weights.ignore("model.embed_tokens.")
        if self.clusters is None:
            return g.logits(x, vocabulary, tied=self.own.tied_head)
        count, chosen = self.clusters
        order = weights.vector("masked_embedding.token_ordering", vocabulary)
        if not np.array_equal(np.sort(order), np.arange(vocabulary)):
            raise ModelError(f"{weights.model}: 'masked_embedding.token_ordering' must name each token once.")
        name = weights.output_name(vocabulary, x.width, tied=self.own.tied_head)
        head = weights.tensor(f"{name}.weight", vocabulary, x.width)
        (scores,) = g.linear(x, "masked_embedding", centroids=count)
        return g.clustered_logits(x, scores, chosen, head, order.astype(np.intp))


def read(config: Config, name: str, target: Decoder, target_weights: Weights) -> Assistant:
    """Reads an assistant's config, and checks that it fits the target. `name` is its own, for errors."""
    own = replace(gemma4.read(config), per_layer_size=0)
    refusal = f"{name} cannot draft for {target_weights.model}"
    if not isinstance(target, gemma4.Gemma4):
        raise ModelError(f"{refusal}: it is an assistant for Gemma 4, which that model is not.")
    unified = "unified" in config.text("model_type")
    sizes = {
        "hidden size": (config.integer("backbone_hidden_size", 3840 if unified else 1536), target.hidden),
        "vocabulary size": (own.vocabulary, target.vocabulary),
    }
    theirs = {bool(each.window): (index, each) for index, each in target.attentions.items()}
    for index, ours in own.attentions.items():
        kind = settings.SLIDING if ours.window else settings.GLOBAL
        if bool(ours.window) not in theirs:
            raise ModelError(f"{refusal}: it reads {kind} layers, and the model has none.")
        last, read = theirs[bool(ours.window)]
        sizes[f"{kind} head size"] = ours.head_size, read.head_size
        sizes[f"{kind} key-value head count"] = ours.kv_heads, read.kv_heads
        own = own.with_attention(
            [index], source=read.source or f"model.layers.{last}.self_attn", anchored=True
        )
    for what, (expected, found) in sizes.items():
        if expected != found:
            raise ModelError(
                f"{refusal}: it expects a {what} of {expected}, and the model's is {found}. "
                "Use the assistant that was released with the model."
            )
    return Assistant(own, target, target_weights, _read_clusters(config, own.vocabulary))


def _read_clusters(config: Config, vocabulary: int) -> tuple[int, int] | None:
    if not config.flag("use_ordered_embeddings", False):
        return None
    count = config.integer("num_centroids", 2048)
    if vocabulary % count:
        raise ModelError(
            f"{config.source}: {vocabulary} tokens cannot be shared equally by {count} centroids."
        )
    return count, settings.chosen_of(config, "centroid_intermediate_top_k", count, 32)
