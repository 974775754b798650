"""Records a model's forward pass. Nothing is packed or computed here, so sizes are known before loading."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from longstride import _native
from longstride._native import Gate
from longstride.checkpoints import Tensor
from longstride.checkpoints.packing import whole_panels
from longstride.graph.cache_layout import NO_WINDOW, CacheLayer, CacheLayout, page_bytes
from longstride.graph.ops import Buffer, Experts, Kind, Op, Reach, Routing, Value
from longstride.graph.weights import ExpertTensors, Weights

PICTURES = "pictures"  # the input that a graph declares if it takes pictures


class Graph:
    """A forward pass, as a list of ops with named inputs and outputs. Each method records some ops."""

    def __init__(self, weights: Weights, beside: "Graph | None" = None) -> None:
        """Starts an empty graph. One `beside` another reads and writes that one's cache."""
        self.weights = weights
        self.ops: list[Op] = []
        self.inputs: dict[str, Value] = {}
        self.outputs: dict[str, Value] = {}  # any value may be one: its buffer is then never reused
        self.hidden_states: dict[str, Value] = {}  # after each layer and the final norm, by module name
        self.lookups: dict[str, Tensor] = {}  # the tables of the inputs that the program fills itself
        # An output head may score only each span's shortlist, and the leading tokens or the listed ones.
        self.common_tokens: int | None = None
        self.listed_tokens: Sequence[int] = ()
        self.layout: CacheLayout = beside.layout if beside else CacheLayout()
        self._rotations: dict[tuple[tuple[float, ...], float, bool, tuple[int, ...]], Value] = {}

    @contextmanager
    def reading(self, weights: Weights) -> Iterator[None]:
        """Makes the ops recorded inside take their weights from another checkpoint."""
        usual, self.weights = self.weights, weights
        try:
            yield
        finally:
            self.weights = usual

    @property
    def page_bytes(self) -> int:
        return page_bytes(self.layout.whole)

    @property
    def window_page_bytes(self) -> int:
        return page_bytes(self.layout.windowed)

    @property
    def state_bytes(self) -> int:
        return 4 * sum(op.state_floats for op in self.ops)

    @property
    def sparsity(self) -> float:
        """How many experts a layer has for each one that a row uses, or 1 if there are none."""
        mixtures = (each for op in self.ops for each in op.arguments if isinstance(each, Experts))
        return max((len(experts.matrices) / experts.chosen for experts in mixtures), default=1.0)

    # Inputs and the vocabulary

    def input(self, name: str, width: int) -> Value:
        """Declares rows that the caller gives to `Program.run`, one for each token."""
        return self.inputs.setdefault(name, Value(Buffer(width, narrowed=False), 0, width))

    def embed(self, name: str, vocabulary: int, width: int) -> Value:
        (table,) = self.weights.stacks({name: vocabulary}, width, vocabulary=True)
        return self._record("embed", Buffer(width, narrowed=False), table)

    def with_pictures(self, embedded: Value) -> Value:
        """Puts pictures' vectors in place of their slots' embeddings, if the graph takes pictures."""
        if PICTURES in self.inputs:
            self.ops.append(Op("place_pictures", (self.inputs[PICTURES], embedded)))
        return embedded

    def look_up(self, name: str, vocabulary: int, width: int) -> Value:
        """Embeds tokens from a table that stays in its file."""
        self.lookups[name] = self.weights.tensor(f"{name}.weight", vocabulary, width)
        return self.input(name, width)

    def logits(
        self, x: Value, vocabulary: int, *, tied: bool, common: int | None = None, listed: Sequence[int] = ()
    ) -> Value:
        """Applies the output head. With `common`, it scores only so many leading tokens and the shortlist.

        With `listed`, it scores only each span's shortlist, on which those tokens always belong.
        """
        name = self.weights.output_name(vocabulary, x.width, tied=tied)
        (head,) = self.weights.stacks({name: vocabulary}, x.width, vocabulary=True)
        out = Buffer(whole_panels(vocabulary), x.buffer.narrowed)
        if not listed and (common is None or common >= vocabulary):
            return self._record("linear", out, x, head, np.zeros(0, np.float32)).columns(0, vocabulary)
        self.common_tokens, self.listed_tokens = common, listed
        panels = (common or 0) // _native.PANEL
        return self._record("shortlisted", out, x, head, panels).columns(0, vocabulary)

    def clustered_logits(
        self, x: Value, scores: Value, chosen: int, head: Tensor, order: NDArray[np.intp]
    ) -> Value:
        """Applies the output head to the `chosen` best-scoring clusters, the equal runs of `order`."""
        (matrix,) = self.weights.stack([head.rows(order)], vocabulary=True)
        out = Buffer(len(order), x.buffer.narrowed)
        return self._record("clustered", out, x, scores, chosen, matrix, order.tolist())

    # Products

    def linear(
        self, x: Value, prefix: str, *, bias: bool = False, precise: bool = False, **widths: int
    ) -> list[Value]:
        """Projects `x` once for each name in `widths`. `precise` is for small matrices, such as routers."""
        rows = {f"{prefix}.{name}" if prefix else name: width for name, width in widths.items()}
        parts, names = [], iter(rows)
        for weights in self.weights.stacks(rows, x.width, precise=precise):
            out = Buffer(whole_panels(weights.shape[0]), x.buffer.narrowed)
            biases = np.zeros(out.width if bias else 0, np.float32)
            for start, name in zip(weights.starts, names, strict=False):
                parts.append(Value(out, start, rows[name]))
                if bias:
                    biases[start : start + rows[name]] = self.weights.vector(f"{name}.bias", rows[name])
            self._record("linear", out, x, weights, biases)
        return parts

    def experts(
        self,
        x: Value,
        scores: Value,
        routing: Routing,
        tensors: Sequence[ExpertTensors],
        function: Gate,
        biases: NDArray[np.float32] | None = None,
    ) -> Value:
        """Mixes the experts that `scores` choose. A row of `biases` has one's gate, up and down biases."""
        experts = Experts(self.weights.stack_experts(tensors), routing.chosen)
        routing = routing._replace(gains=routing.gains or [1.0] * scores.width)
        flat = np.zeros(0, np.float32) if biases is None else biases.ravel()
        return self._record("mix_experts", _like(x), x, scores, routing, experts, flat, function)

    # A row at a time

    def rms_norm(
        self,
        x: Value,
        weight: str | NDArray[np.float32],
        epsilon: float,
        size: int | None = None,
        *,
        plus: float = 0,
    ) -> Value:
        """Normalises each run of columns as long as the weight, or `size`, by itself."""
        if isinstance(weight, str):
            weight = self.weights.vector(f"{weight}.weight", size or x.width)
        return self._record("rms_norm", _like(x), x, weight + np.float32(plus) if plus else weight, epsilon)

    def rotations(
        self,
        frequencies: Sequence[float],
        magnitude: float,
        *,
        anchored: bool = False,
        axes: Sequence[int] = (),
    ) -> Value:
        """Returns each row's rotary position embedding, for `rotate`. Layers that ask alike share one.

        With `axes`, each frequency turns by the position in the text (0), or down (1) or across (2) a grid.
        """
        key = tuple(frequencies), magnitude, anchored, tuple(axes)
        if key not in self._rotations:
            self._rotations[key] = self._record(
                "rotations", Buffer(2 * len(frequencies), narrowed=False), *key
            )
        return self._rotations[key]

    def rotate(self, x: Value, rotations: Value, head_size: int) -> Value:
        return self._record("rotate", _like(x), x, self.rows_like(rotations, x), head_size)

    def add(self, a: Value, b: Value) -> Value:
        return self._record("add", _like(b), self.rows_like(a, b), b)

    def scale(self, x: Value, factor: float) -> Value:
        return self._record("scale", _like(x), x, factor)

    def scale_by_position(self, x: Value, rate: float, period: int) -> Value:
        return self._record("scale_by_position", _like(x), x, rate, period)

    def soft_cap(self, x: Value, cap: float) -> Value:
        """Squashes `x` to within `cap` of zero, in place."""
        self.ops.append(Op("soft_cap", (x, cap, x)))
        return x

    def gated(self, gate: Value, up: Value, function: Gate) -> Value:
        return self._record(
            "gated", Buffer(up.width, gate.buffer.narrowed), gate, self.rows_like(up, gate), function
        )

    def deinterleave(self, x: Value, size: int) -> tuple[Value, Value]:
        """Returns the even runs of `size` columns, and the odd."""
        even, odd = (
            self._record(
                "pick_columns",
                Buffer(x.width // 2, x.buffer.narrowed),
                x.columns(at, x.width - at),
                size,
                2 * size,
            )
            for at in (0, size)
        )
        return even, odd

    def concatenate(self, a: Value, b: Value) -> Value:
        out = Value(Buffer(a.width + b.width, a.buffer.narrowed), 0, a.width + b.width)
        for x, at in ((a, 0), (b, a.width)):
            self.ops.append(Op("pick_columns", (x, x.width, x.width, out.columns(at, x.width))))
        return out

    def wanted_rows(self, x: Value) -> Value:
        """Drops the rows whose logits nobody asked for."""
        return x if x.buffer.narrowed else self._record("narrow", Buffer(x.width, narrowed=True), x)

    def rows_like(self, x: Value, other: Value) -> Value:
        return self.wanted_rows(x) if other.buffer.narrowed else x

    # Across tokens

    def cache(self, layer: str, keys: Value, values: Value, head_size: int) -> None:
        cached = self.layout.layers.setdefault(layer, CacheLayer(keys.width // head_size, head_size))
        self.ops.append(Op("store_kv", (keys, values, cached)))

    def attend(
        self,
        layer: str,
        queries: Value,
        scale: float,
        window: int | None = None,
        *,
        first: int = 0,
        anchored: bool = False,
        keep_all: bool = False,
        whole_grids: bool = False,
        sinks: Sequence[float] = (),
    ) -> Value:
        """Attends causally over a layer of the cache. The window counts the query's own position.

        `first`, `anchored` and `whole_grids` are as in `Reach`. With `keep_all` the window only masks, and
        frees no pages.
        """
        cached, reach = self.layout.layers[layer], Reach(window or NO_WINDOW, first, anchored, whole_grids)
        # One more than most need, for an anchored query.
        cached.reach = max(cached.reach, NO_WINDOW if keep_all else window or NO_WINDOW)
        return self._record("attend", _like(queries), queries, cached, reach, scale, sinks)

    def remember(self, layer: str, x: Value) -> None:
        """Keeps each row in the cache, at 16 bits."""
        cached = self.layout.layers.setdefault(layer, CacheLayer(0, x.width))
        self.ops.append(Op("store_vector", (x, cached)))

    def previous(self, layer: str) -> Value:
        """Returns what was remembered for the token before each row's, or zeros at a sequence's start."""
        cached = self.layout.layers[layer]
        return self._record("previous_vector", Buffer(cached.head_size, narrowed=False), cached)

    def convolve(self, x: Value, name: str, taps: int, *, then_silu: bool = True) -> Value:
        weights = self.weights.vector(f"{name}.weight", x.width, 1, taps)[:, 0].T.flatten()
        return self._record("convolve", _like(x), x, weights, then_silu, state_floats=(taps - 1) * x.width)

    def delta_rule(self, q: Value, k: Value, v: Value, b: Value, a: Value, name: str, key_size: int) -> Value:
        heads = b.width
        rates, biases = (
            self.weights.vector(f"{name}.{part}", heads).tolist() for part in ("A_log", "dt_bias")
        )
        floats = heads * key_size * whole_panels(v.width // heads)
        return self._record(
            "delta_rule", _like(v), q, k, v, b, a, rates, biases, key_size, state_floats=floats
        )

    def _record(self, kind: Kind, out: Buffer, *arguments: object, state_floats: int = 0) -> Value:
        value = Value(out, 0, out.width)
        self.ops.append(Op(kind, (*arguments, value), state_floats))
        return value


def packed_bytes(graphs: Sequence[Graph]) -> int:
    """Returns the size of the graphs' packed weights, each counted once."""
    return sum(w.packed_bytes for w in {w for graph in graphs for op in graph.ops for w in op.weights()})


def _like(x: Value) -> Buffer:
    return Buffer(x.width, x.buffer.narrowed)
