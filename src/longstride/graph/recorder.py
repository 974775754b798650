"""Records a model's forward pass. Nothing is packed or computed here, so sizes are known before loading."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from longstride import _native
from longstride.checkpoints import Checkpoint
from longstride.checkpoints.packing import StackedWeights, damaged, stack, whole_panels

_NO_WINDOW = 2**31 - 1


@dataclass(frozen=True, eq=False)
class Buffer:
    """What one op writes: float32, a row for each token of the batch or, if `narrowed`, each wanted one."""

    width: int
    narrowed: bool


@dataclass(frozen=True)
class Value:
    """Some columns of a buffer."""

    buffer: Buffer
    start: int
    width: int


@dataclass(frozen=True)
class Op:
    """A method of the native program, and its arguments: values, weights and constants."""

    method: Callable[..., None]
    arguments: tuple[object, ...]


class Graph:
    """Weights are named as the checkpoint names them, less `.weight`."""

    def __init__(self, checkpoint: Checkpoint, weight_format: _native.Format | None) -> None:
        self.ops: list[Op] = []
        self.kv_layers: list[tuple[int, int]] = []  # heads and head size
        self.weights: dict[tuple[str, ...], list[StackedWeights]] = {}
        self.tensors_read: set[str] = set()
        self._checkpoint = checkpoint
        self._format = weight_format

    @property
    def weight_bytes(self) -> int:
        return sum(weights.packed_bytes for stacks in self.weights.values() for weights in stacks)

    @property
    def page_bytes(self) -> int:
        return _native.KvStore.page_bytes(self.kv_layers)

    def embed(self, name: str, vocabulary: int, width: int) -> Value:
        (table,) = self._stacks({name: vocabulary}, width, vocabulary=True)
        return self._record(_native.Program.embed, Buffer(width, narrowed=False), table)

    def logits(self, x: Value, name: str, vocabulary: int, tied_to: str | None = None) -> Value:
        """The output head. It shares the matrix that it is tied to, unless the checkpoint stores another."""
        if tied_to is not None and f"{name}.weight" in self._checkpoint:
            head, table = (
                self._checkpoint.tensor(f"{n}.weight", (vocabulary, x.width)) for n in (name, tied_to)
            )
            self.tensors_read.add(head.name)
            tied_to = tied_to if head.same_bytes(table) else None
        return self._multiply(x, {tied_to or name: vocabulary}, vocabulary=True)[0]

    def linear(self, x: Value, prefix: str, *, bias: bool = False, **widths: int) -> list[Value]:
        """One projection of `x` for each name in `widths`."""
        return self._multiply(x, {f"{prefix}.{name}": n for name, n in widths.items()}, bias=bias)

    def rms_norm(self, x: Value, name: str, epsilon: float, size: int | None = None) -> Value:
        """With `size`, each head of that size is normalised by itself."""
        weight = self._vector(f"{name}.weight", size or x.width)
        return self._record(_native.Program.rms_norm, _like(x), x, weight, epsilon)

    def rotations(self, frequencies: Sequence[float], magnitude: float) -> Value:
        """Each row's rotary position embedding, for `rotate`."""
        out = Buffer(2 * len(frequencies), narrowed=False)
        return self._record(_native.Program.rotations, out, frequencies, magnitude)

    def rotate(self, x: Value, rotations: Value) -> Value:
        return self._record(_native.Program.rotate, _like(x), x, rotations)

    def add(self, a: Value, b: Value) -> Value:
        return self._record(_native.Program.add, _like(a), a, b)

    def swiglu(self, gate: Value, up: Value) -> Value:
        return self._record(_native.Program.swiglu, _like(gate), gate, up)

    def cache(self, keys: Value, values: Value, head_size: int) -> int:
        """Stores keys and values in a new layer of the cache, and returns its number."""
        self.kv_layers.append((keys.width // head_size, head_size))
        layer = len(self.kv_layers) - 1
        self.ops.append(Op(_native.Program.store_kv, (keys, values, layer)))
        return layer

    def attend(self, queries: Value, layer: int, scale: float, window: int | None = None) -> Value:
        """Causal attention over a layer of the cache. The window counts the query's own position."""
        return self._record(
            _native.Program.attend, _like(queries), queries, layer, window or _NO_WINDOW, scale
        )

    def wanted_rows(self, x: Value) -> Value:
        """Drops the rows whose logits nobody asked for."""
        return self._record(_native.Program.narrow, Buffer(x.width, narrowed=True), x)

    def _multiply(
        self, x: Value, widths: dict[str, int], *, bias: bool = False, vocabulary: bool = False
    ) -> list[Value]:
        parts, names = [], iter(widths)
        for weights in self._stacks(widths, x.width, vocabulary=vocabulary):
            out = Buffer(whole_panels(weights.shape[0]), x.buffer.narrowed)
            biases = np.zeros(out.width if bias else 0, np.float32)
            for start, name in zip(weights.starts, names, strict=False):
                parts.append(Value(out, start, widths[name]))
                if bias:
                    biases[start : start + widths[name]] = self._vector(f"{name}.bias", widths[name])
            self._record(_native.Program.linear, out, x, weights, biases)
        return parts

    def _stacks(self, rows: dict[str, int], columns: int, *, vocabulary: bool) -> list[StackedWeights]:
        tensors = [self._checkpoint.tensor(f"{name}.weight", (n, columns)) for name, n in rows.items()]
        self.tensors_read.update(f"{name}.weight" for name in rows)
        return self.weights.setdefault(tuple(rows), stack(tensors, self._format, vocabulary=vocabulary))

    def _vector(self, name: str, size: int) -> NDArray[np.float32]:
        tensor = self._checkpoint.tensor(name, (size,))
        self.tensors_read.add(name)
        values = tensor.to_float32()
        if not np.isfinite(values).all():
            raise damaged(tensor)
        return values

    def _record(self, method: Callable[..., None], out: Buffer, *arguments: object) -> Value:
        value = Value(out, 0, out.width)
        self.ops.append(Op(method, (*arguments, value)))
        return value


def _like(x: Value) -> Buffer:
    return Buffer(x.width, x.buffer.narrowed)
