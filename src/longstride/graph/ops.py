"""The data that a graph is made of: ops, and the values that they read and write. A back end lowers them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from longstride.checkpoints.packing import StackedWeights

# kernels/runtime/program.h says what each kind computes, and lists its arguments.
Kind = Literal[
    "embed", "linear", "mix_experts", "shortlisted", "clustered", "scale_by_position",
    "rms_norm", "rotations", "rotate", "add", "scale", "soft_cap", "gated", "pick_columns", "narrow",
    "store_kv", "attend", "store_vector", "previous_vector", "convolve", "delta_rule",
    "layer_norm", "activate", "scale_columns", "add_table_rows", "attend_spans", "pool",
    "place_pictures", "merge_patches", "clamp", "shift_columns",
]  # fmt: skip


@dataclass(frozen=True, eq=False)
class Buffer:
    """A float32 activation, with a row for each token of the batch or, if `narrowed`, each wanted one."""

    width: int
    narrowed: bool


@dataclass(frozen=True)
class Value:
    """A range of a buffer's columns, which is what ops read and write."""

    buffer: Buffer
    start: int
    width: int

    def columns(self, start: int, width: int) -> "Value":
        return Value(self.buffer, self.start + start, width)


class Reach(NamedTuple):
    window: int  # positions that a query sees, its own included
    first: int  # earlier positions hold no keys
    anchored: bool  # every query stands at the last position that the target model has computed
    whole_grids: bool  # a query in a picture's tile also sees the rest of that tile


class Routing(NamedTuple):
    """How a row's scores choose and weigh experts. kernels/runtime/routing.h describes each field."""

    chosen: int
    gains: Sequence[float] = ()  # none stands for ones
    normalize: bool = True
    sigmoid: bool = False
    biases: Sequence[float] = ()


@dataclass(frozen=True)
class Experts:
    matrices: list[tuple[StackedWeights, ...]]  # each one's gate and up, stacked or apart, and then its down
    chosen: int


@dataclass(frozen=True)
class Op:
    """One step of a forward pass: a kind, and its arguments (values, weights and constants)."""

    kind: Kind
    arguments: tuple[object, ...]
    state_floats: int = 0  # the size of its recurrent state, for each sequence

    def weights(self, *, for_one_row: bool = False) -> Iterator[StackedWeights]:
        for argument in self.arguments:
            if isinstance(argument, StackedWeights):
                yield argument
            elif isinstance(argument, Experts):
                for own in argument.matrices[: argument.chosen if for_one_row else None]:
                    yield from own
