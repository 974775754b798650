"""The decoder block that every architecture and head shares, and its usual parts.

A part holds sizes and settings, and calling it records its ops. `layer` is the prefix of its tensors' names,
such as "model.layers.3.". With `narrow`, every row goes into the cache, but only the wanted rows come out.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from longstride.graph import Gate, Graph, Routing, Value
from longstride.graph.weights import PROJECTIONS
from longstride.models.rope import Rope


@dataclass(frozen=True)
class Norm:
    """An RMS norm, which multiplies by its stored weight plus `plus`."""

    epsilon: float
    plus: float = 0

    def __call__(self, g: Graph, x: Value, name: str, size: int | None = None) -> Value:
        return g.rms_norm(x, name, self.epsilon, size, plus=self.plus)


@dataclass(frozen=True)
class Attention:
    """Causal grouped-query attention with rotary positions."""

    heads: int
    kv_heads: int
    head_size: int
    rope: Rope | None  # a layer with none knows positions only by what it may see
    window: int | None = None
    scale: float | None = None  # of the scores, if not one over the root of the head size
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: Norm | None = None
    value_epsilon: float | None = None  # of a norm without weights, on each head's values
    keys_as_values: bool = False  # one projection gives both
    gated: bool = False  # each head's query comes with a sigmoid gate for its output
    fused: bool = True  # the queries come from one matrix product with the keys and values
    joined: bool = False  # the checkpoint stores the three as one matrix, `qkv_proj`
    sinks: bool = False  # each head has a learned score, which takes a share of its attention
    query_growth: tuple[float, int] | None = None  # the rate and period of `Graph.scale_by_position`
    whole_grids: bool = False  # the rows of a picture see one another both ways
    source: str | None = None  # the module whose keys and values it reads, if it has none of its own
    first: int = 0  # this and the next two are for heads: see `Graph.attend`
    anchored: bool = False
    keep_all: bool = False
    name: str = "self_attn"
    norm_name: str = "norm"  # after "q_" and "k_"
    output_name: str = "o_proj"

    def __call__(self, g: Graph, x: Value, layer: str, narrow: bool) -> Value:
        name, size, gate = layer + self.name, self.head_size, None
        width = self.heads * size * (2 if self.gated else 1)
        if self.source:
            g.weights.ignore(f"{name}.k_", f"{name}.v_")
        fused = [] if self.source else self.store(g, x, layer, width if self.fused else 0)
        if fused:
            q = g.wanted_rows(fused[0]) if narrow else fused[0]
        else:
            (q,) = g.linear(g.wanted_rows(x) if narrow else x, name, bias=self.qkv_bias, q_proj=width)
        if self.gated:
            q, gate = g.deinterleave(q, size)
        q = self._position(g, q, f"{name}.q_{self.norm_name}")
        mixed = g.attend(
            self.source or name,
            g.scale_by_position(q, *self.query_growth) if self.query_growth else q,
            self.scale or 1 / math.sqrt(size),
            self.window,
            first=self.first,
            anchored=self.anchored,
            keep_all=self.keep_all,
            whole_grids=self.whole_grids,
            sinks=g.weights.vector(f"{name}.sinks", self.heads).tolist() if self.sinks else (),
        )
        mixed = g.gated(gate, mixed, Gate.sigmoid) if gate else mixed
        return project(g, mixed, name, {self.output_name: x.width}, self.output_bias)[0]

    def store(self, g: Graph, x: Value, layer: str, query_width: int = 0) -> list[Value]:
        """Caches the keys and values. Returns the queries from the same product, if given their width."""
        name, size, kv_width = layer + self.name, self.head_size, self.kv_heads * self.head_size
        widths = {"q_proj": query_width, "k_proj": kv_width, "v_proj": 0 if self.keys_as_values else kv_width}
        widths = {part: width for part, width in widths.items() if width}
        parts = project(g, x, name, widths, self.qkv_bias, "qkv_proj" if self.joined else None)
        k, v = self._position(g, parts[1 if query_width else 0], f"{name}.k_{self.norm_name}"), parts[-1]
        if self.value_epsilon is not None:
            v = g.rms_norm(v, np.ones(size, np.float32), self.value_epsilon)
        g.cache(name, k, v, size)
        return parts[:1] if query_width else []

    def _position(self, g: Graph, x: Value, norm: str) -> Value:
        x = self.qk_norm(g, x, norm, self.head_size) if self.qk_norm else x
        if (rope := self.rope) is None:
            return x
        rotations = g.rotations(rope.frequencies, rope.magnitude, anchored=self.anchored, axes=rope.axes)
        return g.rotate(x, rotations, self.head_size)


@dataclass(frozen=True)
class Mlp:
    """A gated feed-forward network, such as SwiGLU."""

    intermediate: int
    activation: Gate = Gate.silu
    bias: bool = False
    name: str = "mlp"
    parts: tuple[str, str, str] = PROJECTIONS
    joined: str | None = None  # the one matrix that holds the gate and then up, if they are stored so

    def __call__(self, g: Graph, x: Value, layer: str) -> Value:
        name, widths = layer + self.name, dict.fromkeys(self.parts[:2], self.intermediate)
        gate, up = project(g, x, name, widths, self.bias, self.joined)
        return project(g, g.gated(gate, up, self.activation), name, {self.parts[2]: x.width}, self.bias)[0]


@dataclass(frozen=True)
class Moe:
    """A mixture of SwiGLU experts, of which a router chooses a few for each token."""

    count: int
    intermediate: int
    routing: Routing
    name: str = "mlp"
    parts: tuple[str, str, str] = PROJECTIONS
    choice_bias: str | None = None  # the name of the routing's biases

    def __call__(self, g: Graph, x: Value, layer: str) -> Value:
        name, routing = layer + self.name, self.routing
        (scores,) = g.linear(x, name, precise=True, gate=self.count)
        experts = g.weights.experts(f"{name}.experts", self.count, x.width, self.intermediate, self.parts)
        if self.choice_bias:
            routing = routing._replace(
                biases=g.weights.vector(f"{name}.{self.choice_bias}", self.count).tolist()
            )
        return g.experts(x, scores, routing, experts, Gate.silu)


@dataclass(frozen=True)
class Block:
    """One decoder layer: attention and then a feed-forward part, each added to the residual stream."""

    attention: Callable[[Graph, Value, str, bool], Value]  # or whatever else mixes tokens
    feed_forward: Callable[[Graph, Value, str], Value]
    norm: Norm
    # The names of the norms before the two parts, and after them. None is for no norm.
    pre_norms: tuple[str | None, str | None] = ("input_layernorm", "post_attention_layernorm")
    post_norms: tuple[str | None, str | None] = (None, None)
    residual_scale: float | None = None  # of what each part adds

    def __call__(self, g: Graph, x: Value, layer: str, narrow: bool) -> Value:
        mixed = self.attention(g, self._norm(g, x, layer, self.pre_norms[0]), layer, narrow)
        x = self._add(g, x, self._norm(g, mixed, layer, self.post_norms[0]))
        fed = self.feed_forward(g, self._norm(g, x, layer, self.pre_norms[1]), layer)
        return self._add(g, x, self._norm(g, fed, layer, self.post_norms[1]))

    def store(self, g: Graph, x: Value, layer: str) -> None:
        """Records only what puts the layer's keys and values in the cache."""
        assert isinstance(self.attention, Attention)
        self.attention.store(g, self._norm(g, x, layer, self.pre_norms[0]), layer)

    def _norm(self, g: Graph, x: Value, layer: str, name: str | None) -> Value:
        return self.norm(g, x, layer + name) if name else x

    def _add(self, g: Graph, x: Value, part: Value) -> Value:
        return g.add(x, g.scale(part, self.residual_scale) if self.residual_scale else part)


def project(
    g: Graph, x: Value, module: str, widths: dict[str, int], bias: bool = False, joined: str | None = None
) -> list[Value]:
    """Projects `x` by each of a module's matrices, or by the one called `joined` that has all their rows."""
    if joined is None:
        return g.linear(x, module, bias=bias, precise=False, **widths)
    (whole,) = project(g, x, module, {joined: sum(widths.values())}, bias)
    starts = accumulate(widths.values(), initial=0)
    return [whole.columns(start, width) for start, width in zip(starts, widths.values(), strict=False)]
