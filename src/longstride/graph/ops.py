"""What a graph is made of."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from longstride.checkpoints.packing import StackedWeights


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

    def columns(self, start: int, width: int) -> "Value":
        return Value(self.buffer, self.start + start, width)


@dataclass(frozen=True)
class Experts:
    pairs: list[tuple[StackedWeights, ...]]
    chosen: int


@dataclass(frozen=True)
class Op:
    """A method of the native program, and its arguments: values, weights and constants."""

    method: Callable[..., None]
    arguments: tuple[object, ...]
    state_floats: int = 0  # what it carries for each sequence

    def weights(self, *, for_one_row: bool = False) -> Iterator[StackedWeights]:
        for argument in self.arguments:
            if isinstance(argument, StackedWeights):
                yield argument
            elif isinstance(argument, Experts):
                for pair in argument.pairs[: argument.chosen if for_one_row else None]:
                    yield from pair
