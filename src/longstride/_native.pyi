"""The C++ core. The headers under kernels/runtime document each member."""

import enum
from array import array
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

MAX_ADAPTERS: int
PANEL: int
GROUP: int
PAGE_SLOTS: int
CHUNK_SLOTS: int
NOT_FINITE: int
NOTHING_ALLOWED: int
LENGTH_STEPS: list[int]
SHARE_STEPS: list[float]
COUNT_STEPS: list[int]
END_OF_TEXT: int

_Span: TypeAlias = tuple[
    Sequence[int],
    int,
    Sequence[int],
    Sequence[int],
    int,
    int,
    Sequence[tuple[int, int]],
    Sequence[int],
    Sequence[int],
    int,
    Sequence[Grid],
]
_Fields: TypeAlias = Sequence[tuple[int, NDArray[np.int32]]]

class Format(enum.Enum):
    q8 = 0
    q4 = 1
    bf16 = 2
    q5 = 3
    q6 = 4
    q2 = 5
    q3 = 6
    iq4 = 7
    fp4 = 8
    @property
    def bits(self) -> int: ...
    @property
    def integer(self) -> bool: ...
    @property
    def rounds(self) -> bool: ...

class Scaling(enum.Enum):
    half = 0
    single = 1
    half_zero = 2
    single_zero = 3
    half_minimum = 4
    two_level = 5
    two_level_signed = 6
    two_level_nibbles = 7
    two_level_groups = 8
    exponent = 9
    @property
    def halves(self) -> int: ...
    @property
    def words(self) -> int: ...
    @property
    def span(self) -> int: ...

class Layout:
    def __init__(self, format: Format, scaling: Scaling, span: int, /) -> None: ...

class Dtype(enum.Enum):
    f32 = 0
    f16 = 1
    bf16 = 2

def instruction_sets() -> list[str]: ...
def exp(x: float, /) -> float: ...
def log(x: float, /) -> float: ...
def logprobs(
    runtime: Runtime, logits: Output, row: int, token: int, top: int, /
) -> tuple[float, list[tuple[int, float]]]: ...
def trim_heap() -> None: ...

class Runtime:
    def __init__(self, isa: str, threads: int, /) -> None: ...
    @property
    def isa(self) -> str: ...
    @property
    def threads(self) -> int: ...
    def sibling(self) -> Runtime:
        """A runtime for another model: it takes turns on the same threads, and has its own weights."""
    def clock(self) -> float:
        """Seconds, on a clock that leaves out the time spent waiting for a turn."""
    def time_reading(self, matrices: Sequence[Matrix], streams: int, /) -> float: ...

class Matrix:
    def __init__(
        self, runtime: Runtime, layout: Layout, rows: int, columns: int, order: Sequence[int], /
    ) -> None: ...
    @staticmethod
    def packed_bytes(layout: Layout, rows: int, packed_columns: int, /) -> int: ...
    def pack(self, first_row: int, data: NDArray[np.uint8], dtype: Dtype) -> bool: ...
    def pack_quantized(
        self,
        first_row: int,
        rows: int,
        codes: NDArray[np.uint8],
        fields: _Fields,
        shift: int,
        scaling: NDArray[np.uint8],
        inline_scaling: tuple[NDArray[np.int32], _Fields, int] | None,
    ) -> bool: ...
    def unpack_row(self, row: int, /) -> list[float]: ...

class LowRank:
    def __init__(
        self, runtime: Runtime, rank: int, a: NDArray[np.float32], b: NDArray[np.float32], scale: float, /
    ) -> None: ...
    @staticmethod
    def packed_bytes(rank: int, rows: int, columns: int, /) -> int: ...

class KvFormat(enum.Enum):
    q8 = 0
    f16 = 1

class KvStore:
    def __init__(
        self, layers: Sequence[tuple[int, int]], pages: int, formats: Sequence[KvFormat] = ()
    ) -> None: ...
    @staticmethod
    def page_bytes(layers: Sequence[tuple[int, int]], formats: Sequence[KvFormat] = ()) -> int: ...
    @property
    def pages(self) -> int: ...
    @property
    def bytes_per_page(self) -> int: ...
    def read_page(self, page: int, out: NDArray[np.uint8], /) -> None: ...
    def write_page(self, page: int, data: NDArray[np.uint8], /) -> None: ...
    def copy_page(self, source: int, target: int, /) -> None: ...
    def keep_path(self, page_table: Sequence[int], chain: int, path: Sequence[int], /) -> None: ...

class View:
    def __init__(self, buffer: int, start: int, width: int, /) -> None: ...

class Reach:
    def __init__(self, window: int, first: int, anchored: bool, whole_grids: bool, /) -> None: ...

class Grid:
    def __init__(self, start: int, rows: int, columns: int, /) -> None: ...
    @property
    def start(self) -> int: ...
    @property
    def rows(self) -> int: ...
    @property
    def columns(self) -> int: ...
    @property
    def end(self) -> int: ...

class Filter(enum.Enum):
    bilinear = 0
    bicubic = 1
    lanczos = 2

def resize(pixels: NDArray[np.uint8], filter: Filter, out: NDArray[np.uint8]) -> None: ...

class Gate(enum.Enum):
    silu = 0
    gelu = 1
    sigmoid = 2
    clamped_silu = 3
    identity = 4

class Routing:
    def __init__(
        self, chosen: int, gains: Sequence[float], normalize: bool, sigmoid: bool, biases: Sequence[float], /
    ) -> None: ...

class Activation(enum.Enum):
    gelu = 0
    gelu_tanh = 1
    tanh = 2
    sigmoid = 3

class Output:
    def array(self) -> NDArray[np.float32]: ...

class Program:
    def __init__(
        self,
        runtime: Runtime,
        store: KvStore,
        max_rows: int,
        max_wanted: int,
        states: int,
        window_store: KvStore | None = None,
    ) -> None: ...
    def add_buffer(self, width: int, narrowed: bool, /) -> int: ...
    def embed(self, table: Matrix, out: View, /) -> None: ...
    def rotations(
        self,
        frequencies: Sequence[float],
        magnitude: float,
        anchored: bool,
        axes: Sequence[int],
        out: View,
        /,
    ) -> None: ...
    def rms_norm(self, x: View, weight: NDArray[np.float32], epsilon: float, out: View, /) -> None: ...
    def rotate(self, x: View, rotations: View, head_size: int, out: View, /) -> None: ...
    def linear(self, x: View, matrix: Matrix, bias: NDArray[np.float32], out: View, /) -> None: ...
    def adapted_linear(
        self,
        x: View,
        matrix: Matrix,
        bias: NDArray[np.float32],
        out: View,
        updates: Sequence[tuple[int, int, LowRank]],
        /,
    ) -> None: ...
    def add(self, a: View, b: View, out: View, /) -> None: ...
    def scale(self, x: View, factor: float, out: View, /) -> None: ...
    def scale_by_position(self, x: View, rate: float, period: int, out: View, /) -> None: ...
    def soft_cap(self, x: View, cap: float, out: View, /) -> None: ...
    def gated(self, gate: View, up: View, function: Gate, out: View, /) -> None: ...
    def pick_columns(self, x: View, size: int, period: int, out: View, /) -> None: ...
    def store_kv(self, keys: View, values: View, layer: int, /) -> None: ...
    def attend(
        self, queries: View, layer: int, reach: Reach, scale: float, sinks: Sequence[float], out: View, /
    ) -> None: ...
    def narrow(self, x: View, out: View, /) -> None: ...
    def store_vector(self, x: View, layer: int, /) -> None: ...
    def previous_vector(self, layer: int, out: View, /) -> None: ...
    def layer_norm(
        self, x: View, weight: NDArray[np.float32], bias: NDArray[np.float32], epsilon: float, out: View, /
    ) -> None: ...
    def activate(self, x: View, function: Activation, out: View, /) -> None: ...
    def scale_columns(self, x: View, factors: NDArray[np.float32], out: View, /) -> None: ...
    def add_table_rows(self, x: View, indices: View, table: NDArray[np.float32], out: View, /) -> None: ...
    def attend_spans(
        self,
        queries: View,
        keys: View,
        values: View,
        head_size: int,
        scale: float,
        before: int,
        after: int,
        bias: NDArray[np.float32],
        out: View,
        /,
    ) -> None: ...
    def pool(self, x: View, weights: View, maximum: bool, out: View, /) -> None: ...
    def place_pictures(self, vectors: View, out: View, /) -> None: ...
    def merge_patches(self, x: View, side: int, mean: bool, out: View, /) -> None: ...
    def clamp(self, x: View, low: float, high: float, out: View, /) -> None: ...
    def shift_columns(self, x: View, shifts: NDArray[np.float32], out: View, /) -> None: ...
    def convolve(self, x: View, weights: NDArray[np.float32], then_silu: bool, out: View, /) -> None: ...
    def delta_rule(
        self,
        queries: View,
        keys: View,
        values: View,
        b: View,
        a: View,
        log_rates: Sequence[float],
        biases: Sequence[float],
        key_size: int,
        out: View,
        /,
    ) -> None: ...
    def mix_experts(
        self,
        x: View,
        scores: View,
        routing: Routing,
        experts: Sequence[Sequence[Matrix]],
        biases: NDArray[np.float32],
        function: Gate,
        out: View,
        /,
    ) -> None: ...
    def shortlisted(self, x: View, matrix: Matrix, common: int, out: View, /) -> None: ...
    def clustered(
        self, x: View, scores: View, chosen: int, matrix: Matrix, order: Sequence[int], out: View, /
    ) -> None: ...
    def output(self, view: View, /) -> Output: ...
    def run(self, spans: Sequence[_Span], /) -> bool: ...
    def keep_path(self, state: int, path: Sequence[int], /) -> None: ...
    @property
    def state_bytes(self) -> int: ...
    def read_state(self, state: int, out: NDArray[np.uint8], /) -> None: ...
    def write_state(self, state: int, data: NDArray[np.uint8], /) -> None: ...
    def copy_state(self, source: int, target: int, /) -> None: ...
    def abandon(self) -> None: ...
    @property
    def seconds(self) -> list[float]: ...

class Sampler:
    def __init__(
        self,
        runtime: Runtime,
        vocabulary: int,
        prompt: Sequence[int],
        *,
        seed: int,
        sample: int,
        bias: Sequence[tuple[int, float]],
        repetition_penalty: float,
        frequency_penalty: float,
        presence_penalty: float,
        stop_tokens: Sequence[int],
        first_stop_position: int,
        temperature: float,
        top_k: int,
        top_p: float,
        min_p: float,
    ) -> None: ...
    def pick(self, logits: Output, row: int, position: int, mask: NDArray[np.int32] | None = None) -> int: ...
    def contenders(
        self, logits: Output, row: int, position: int, count: int, /
    ) -> list[tuple[int, float]]: ...
    def accept(self, token: int, /) -> None: ...

class SuffixIndex:
    def __len__(self) -> int: ...
    def extend(self, tokens: Sequence[int], /) -> None: ...
    def guess(
        self,
        prompt_length: int,
        odds: array[float],
        max_nodes: int,
        max_depth: int,
        floor: float,
        history: Sequence[SuffixIndex],
        /,
    ) -> list[tuple[int, int, int]]: ...
