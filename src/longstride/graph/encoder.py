"""Records an encoder's pass, in which each span is a whole sequence. So it keeps no cache."""

import numpy as np
from numpy.typing import NDArray

from longstride._native import Activation
from longstride.checkpoints import Tensor
from longstride.checkpoints.packing import whole_panels
from longstride.graph.cache_layout import NO_WINDOW
from longstride.graph.ops import Buffer, Op, Value
from longstride.graph.recorder import Graph, packed_bytes
from longstride.graph.smoothing import SmoothedWeights

_NO_BIAS = np.zeros(0, np.float32)


class EncoderGraph(Graph):
    """A graph with the ops of encoders. A decoder's blocks can be recorded in it too, `causal` or not."""

    def __init__(self, weights: SmoothedWeights, *, causal: bool = False) -> None:
        super().__init__(weights)
        self._smooth = weights.smooth
        self._causal = causal
        self._keys_and_values: dict[str, tuple[Value, Value, int]] = {}

    def memory_bytes(self, rows: int) -> int:
        """Estimates what the program takes once it has run a pass of so many rows."""
        arguments = [argument for op in self.ops for argument in op.arguments]
        tables = {id(argument): argument.nbytes for argument in arguments if isinstance(argument, np.ndarray)}
        widths = {argument.buffer.width for argument in arguments if isinstance(argument, Value)}
        # Buffers of one width are reused, and about two of each are live at a time.
        return packed_bytes([self]) + sum(tables.values()) + rows * 2 * 4 * sum(widths)

    def project(self, x: Value, name: str, width: int, *, bias: bool = True, precise: bool = False) -> Value:
        """Applies one linear layer."""
        return self.linear(x, "", bias=bias, precise=precise, **{name: width})[0]

    def project_normed(self, x: Value, norm: str, name: str, width: int, *, bias: bool = True) -> Value:
        """Applies one linear layer to the output of a norm, whose outliers it smooths."""
        if (factors := self._smooth(norm, name, width, x.width)) is not None:
            x = self.scale_columns(x, np.float32(1) / factors)
        return self.project(x, name, width, bias=bias)

    def multiply(self, x: Value, matrix: Tensor, *, precise: bool = True) -> Value:
        """Applies a matrix that is derived from a stored one, such as a few of its rows."""
        (weights,) = self.weights.stack([matrix], precise=precise)
        out = Buffer(whole_panels(matrix.shape[0]), x.buffer.narrowed)
        return self._record("linear", out, x, weights, _NO_BIAS).columns(0, matrix.shape[0])

    def layer_norm(self, x: Value, name: str, epsilon: float) -> Value:
        """Normalises `x`, in place."""
        weight, bias = (self.weights.vector(f"{name}.{part}", x.width) for part in ("weight", "bias"))
        self.ops.append(Op("layer_norm", (x, weight, bias, epsilon, x)))
        return x

    def scale_columns(self, x: Value, factors: NDArray[np.float32]) -> Value:
        return self._record("scale_columns", Buffer(x.width, x.buffer.narrowed), x, factors)

    def activate(self, x: Value, function: Activation) -> Value:
        """Applies a function to each element of `x`, in place."""
        self.ops.append(Op("activate", (x, function, x)))
        return x

    def add_table_rows(self, x: Value, indices: Value, name: str, rows: int) -> Value:
        """Adds to each row of `x`, in place, the row of a small table that its index names."""
        table = self.weights.vector(f"{name}.weight", rows, x.width)
        self.ops.append(Op("add_table_rows", (x, indices, table.ravel(), x)))
        return x

    def pool(self, x: Value, weights: Value, *, maximum: bool = False) -> Value:
        """Returns a row for each span: the weighted sum of its rows, or the maximum of those with weight."""
        return self._record("pool", Buffer(x.width, narrowed=True), x, weights, maximum)

    def attend_spans(
        self,
        queries: Value,
        keys: Value,
        values: Value,
        head_size: int,
        scale: float,
        *,
        window: int | None = None,
        bias: NDArray[np.float32] | None = None,
    ) -> Value:
        """Attends within each span. A two-way window reaches half of its size each way.

        `bias` is added to the scores. It is [head][the query's position - the key's], with 0 in the middle.
        """
        if self._causal:
            before, after = window - 1 if window else NO_WINDOW, 0
        else:
            before = after = window // 2 if window else NO_WINDOW
        out, table = (
            Buffer(queries.width, queries.buffer.narrowed),
            _NO_BIAS if bias is None else bias.ravel(),
        )
        return self._record(
            "attend_spans", out, queries, keys, values, head_size, scale, before, after, table
        )

    # The decoder block's two calls, which here go to the pass's own rows.

    def cache(self, layer: str, keys: Value, values: Value, head_size: int) -> None:
        self._keys_and_values[layer] = keys, values, head_size

    def attend(
        self, layer: str, queries: Value, scale: float, window: int | None = None, **_: object
    ) -> Value:
        return self.attend_spans(queries, *self._keys_and_values[layer], scale, window=window)
