"""gpt-oss: attention with sinks, which slides in every other layer, and experts with biases and a clamp."""

from dataclasses import dataclass

import numpy as np

from longstride.checkpoints import Config
from longstride.errors import ModelError
from longstride.graph import Gate, Graph, Routing, Value
from longstride.graph.weights import ExpertTensors, Weights
from longstride.models import llama, settings
from longstride.models.decoder import Decoder

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
_CLAMPED_GATE = {"swiglu_limit": 7.0, "swiglu_alpha": 1.702}  # constants of the kernel


@dataclass(frozen=True)
class BiasedMoe:
    """A mixture of experts whose router and projections all have biases."""

    count: int
    chosen: int
    intermediate: int

    def __call__(self, g: Graph, x: Value, layer: str) -> Value:
        name = f"{layer}mlp.experts"
        (scores,) = g.linear(x, f"{layer}mlp", bias=True, precise=True, router=self.count)
        both = g.weights.vector(f"{name}.gate_up_proj_bias", self.count, 2 * self.intermediate)
        down = g.weights.vector(f"{name}.down_proj_bias", self.count, x.width)
        biases = np.hstack([both[:, ::2], both[:, 1::2], down])
        experts = self._experts(g.weights, name, x.width)
        return g.experts(x, scores, Routing(self.chosen), experts, Gate.clamped_silu, biases)

    def _experts(self, weights: Weights, name: str, outer: int) -> list[ExpertTensors]:
        """Finds the matrices. transformers stores the gate's outputs and up's in turns, and GGUF apart."""
        count, inner = self.count, self.intermediate
        if f"{name}.gate_up_proj" not in weights:
            return weights.experts(name, count, outer, inner)
        both, downs = (  # as [expert][input][output]
            weights.tensor(f"{name}.{part}", count, *shape).transposed_matrices()
            for part, shape in (("gate_up_proj", (outer, 2 * inner)), ("down_proj", (inner, outer)))
        )
        return [
            (pair.rows(slice(0, None, 2)), pair.rows(slice(1, None, 2)), down)
            for pair, down in zip(both, downs, strict=True)
        ]


def read(config: Config) -> Decoder:
    for key, value in _CLAMPED_GATE.items():
        if config.number(key, value) != value:
            raise ModelError(f"{config.source}: '{key}' is supported only at {value}.")
    config = config.with_defaults(
        attention_bias=True, rms_norm_eps=1e-5, rope_theta=150_000.0, rope_parameters=_YARN
    )
    model = llama.read(config, default_head_size=64, default_positions=131072)
    count = settings.expert_count(config, 128)
    chosen = settings.chosen_of(config, "num_experts_per_tok", count, 4)
    model = model.with_blocks(feed_forward=BiasedMoe(count, chosen, config.integer("intermediate_size")))
    kinds = settings.layer_kinds(config, settings.SLIDING, 2)
    sliding = [index for index, kind in enumerate(kinds) if kind == settings.SLIDING]
    return model.with_attention(sinks=True).with_attention(
        sliding, window=config.integer("sliding_window", 128)
    )
