"""Measures how fast this machine reads memory, and the kernels stream weights. It needs no model."""

from dataclasses import dataclass
from statistics import median

import numpy as np

from longstride import _native
from longstride.checkpoints.scheme import WEIGHT_FORMATS
from longstride.graph import Span

READ_STREAMS = (1, 2, 4)  # which is fastest depends on the processor

_MAX_BYTES = 640 << 20  # far more than a processor's caches hold
_COLUMNS = 2048
_MATRIX_ROWS = 4096  # with the columns, a typical layer's
_ROUNDS = 3
_OUTSIDE_PRODUCTS = 0.05  # of a plain step at a short context: attention, norms, sampling


@dataclass(frozen=True)
class Bandwidth:
    """The measured rates, in bytes a second."""

    reading: float
    streaming: dict[str, float]  # by weight format, through a product of one row

    def decode_rate(self, parameters: int, weights: str) -> float:
        """Forecasts tokens a second with no speculation, when each token streams every weight once."""
        return self.streaming[weights] * (1 - _OUTSIDE_PRODUCTS) / weight_bytes(parameters, weights)


def weight_bytes(parameters: int, weights: str) -> int:
    block = _native.Matrix.packed_bytes(_layout(weights), _native.PANEL, _native.GROUP)
    return parameters * block // (_native.PANEL * _native.GROUP)


def measure_bandwidth(runtime: _native.Runtime, memory: int) -> Bandwidth:
    """Measures the rates in about `memory` bytes. The formats take turns, to push each other out of cache."""
    one_of_each = sum(weight_bytes(_MATRIX_ROWS * _COLUMNS, weights) for weights in WEIGHT_FORMATS)
    count = max(1, min(memory, _MAX_BYTES) // one_of_each)
    products = {weights: _Products(runtime, weights, count) for weights in WEIGHT_FORMATS}
    matrices = [matrix for each in products.values() for matrix in each.matrices]
    reads: dict[int, list[float]] = {streams: [] for streams in READ_STREAMS}
    passes: dict[str, list[float]] = {weights: [] for weights in WEIGHT_FORMATS}
    for _ in range(_ROUNDS):
        for streams, times in reads.items():
            times.append(runtime.time_reading(matrices, streams))
        for weights, times in passes.items():
            times.append(products[weights].time())
    return Bandwidth(
        reading=sum(each.bytes for each in products.values()) / min(map(median, reads.values())),
        streaming={weights: products[weights].bytes / median(times) for weights, times in passes.items()},
    )


class _Products:
    """A program that multiplies one row by `count` matrices."""

    def __init__(self, runtime: _native.Runtime, weights: str, count: int) -> None:
        values = np.ones(_MATRIX_ROWS * _COLUMNS, np.float16).view(np.uint8)
        self.matrices = [
            _native.Matrix(runtime, _layout(weights), _MATRIX_ROWS, _COLUMNS, []) for _ in range(count)
        ]
        self.bytes = weight_bytes(count * _MATRIX_ROWS * _COLUMNS, weights)
        self._program = program = _native.Program(runtime, _native.KvStore([(1, 32)], 1), 1, 1, 0)
        row, out = (_native.View(program.add_buffer(n, False), 0, n) for n in (_COLUMNS, _MATRIX_ROWS))
        program.embed(self.matrices[0], row)
        for matrix in self.matrices:
            matrix.pack(0, values, _native.Dtype.f16)  # pages that were never written all read from one
            program.linear(row, matrix, np.zeros(0, np.float32), out)

    def time(self) -> float:
        self._program.run([Span([0], 1, (), (0,), 1)])
        return sum(self._program.seconds)


def _layout(weights: str) -> _native.Layout:
    return _native.Layout(_native.Format[weights], _native.Scaling.half, 1)
