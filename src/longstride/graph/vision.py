"""Records a vision encoder's pass over one tile, whose patches are its rows, in reading order."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from longstride._native import KvFormat
from longstride.graph.cache_formats import MAX_Q8_SCORE, expected_score
from longstride.graph.encoder import EncoderGraph
from longstride.graph.ops import Buffer, Op, Value
from longstride.graph.recorder import Graph
from longstride.graph.smoothing import SmoothedWeights


class VisionGraph(EncoderGraph):
    """An encoder's graph for one span, which is one grid. It wants a row for each merged square."""

    def __init__(self, weights: SmoothedWeights, kv_format: KvFormat) -> None:
        super().__init__(weights)
        self._kv_format = kv_format

    def attend_tile(self, queries: Value, keys: Value, values: Value, head_size: int, scale: float) -> Value:
        """Attends over the whole tile: in integers where a decoder would, and otherwise in floats."""
        if (
            self._kv_format is KvFormat.f16
            or expected_score(self, queries, keys, head_size, scale) > MAX_Q8_SCORE
        ):
            return self.attend_spans(queries, keys, values, head_size, scale)
        Graph.cache(self, "tile", keys, values, head_size)  # every layer writes over the one before
        return Graph.attend(self, "tile", queries, scale, whole_grids=True)

    def axial_rotations(self, frequencies: Sequence[float], axes: tuple[int, int]) -> Value:
        """Returns rotations whose first half of the pairs turns by one axis, and the second by the other."""
        return self.rotations([*frequencies, *frequencies], 1.0, axes=[a for a in axes for _ in frequencies])

    def norm_and_project(self, x: Value, norm: str, epsilon: float, widths: dict[str, int]) -> list[Value]:
        """Applies a layer norm to a copy of `x`, and then each of some linear layers."""
        weight, bias = (self.weights.vector(f"{norm}.{part}", x.width) for part in ("weight", "bias"))
        normed = self._record("layer_norm", Buffer(x.width, narrowed=False), x, weight, bias, epsilon)
        return self.linear(normed, "", bias=True, precise=False, **widths)

    def merge(self, x: Value, side: int, *, mean: bool = False) -> Value:
        """Returns a row for each square of patches: their mean, or all of them joined in reading order."""
        out = Buffer(x.width if mean else x.width * side * side, narrowed=True)
        return self._record("merge_patches", out, x, side, mean)

    def clamp(self, x: Value, low: float, high: float) -> Value:
        return self._record("clamp", Buffer(x.width, x.buffer.narrowed), x, low, high)

    def shift_columns(self, x: Value, shifts: NDArray[np.float32]) -> Value:
        """Adds a number to each column of `x`, in place."""
        self.ops.append(Op("shift_columns", (x, shifts, x)))
        return x
