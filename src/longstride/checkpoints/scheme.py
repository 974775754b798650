"""Quantisation schemes: how a tensor's codes map onto the weight formats of kernels/layout.h."""

from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from longstride._native import Format, Scaling

# What `--weights` may ask for, narrowest first.
WEIGHT_FORMATS = tuple(each.name for each in sorted(Format, key=lambda each: each.bits) if each.rounds)

_WIDER = {Scaling.half: Scaling.single, Scaling.half_zero: Scaling.single_zero}

# The parts of some small numbers, from their low bits up: each part's width, and its first bit in a row for
# each number.
Fields: TypeAlias = tuple[tuple[int, NDArray[np.int32]], ...]


def format_for(bits: int) -> Format:
    """The narrowest format that holds codes of `bits` bits under every kind of float scale."""
    fitting = (each for each in Format if each.integer and each.rounds and each.bits >= bits)
    return min(fitting, key=lambda each: each.bits)


def centring_shift(bits: int) -> int:
    """The number that moves the middle code of `bits` bits to level 0 of the format that holds it."""
    return (1 << format_for(bits).bits - 1) - (1 << bits - 1)


class InlineScaling(NamedTuple):
    """Where a row's scaling lies among its codes, span after span."""

    halves: NDArray[np.int32]  # the first bit of each
    fields: Fields  # of each byte of the words
    shift: int  # added to each of those bytes


@dataclass(frozen=True, eq=False)
class QuantScheme:
    """How the kernels hold a quantised tensor's codes and scales without rounding them again.

    The `fields` of a packed column, with `shift` added, make the kernels' code. Packed column i is the
    tensor's column `order[i]`, or padding where that is -1. With no order, they are the tensor's own.
    Unless the scaling is inline, `Tensor.read_quantized` gives it apart from the codes.
    """

    format: Format
    scaling: Scaling
    span: int
    fields: Fields
    shift: int = 0
    order: NDArray[np.int32] | None = None
    inline_scaling: InlineScaling | None = None

    def shared_with(self, other: "QuantScheme") -> "QuantScheme | None":
        """The one of two schemes whose layout holds both, or None. Halves fit in float32."""
        if self.order is None or other.order is None:
            same_order = self.order is other.order
        else:
            same_order = np.array_equal(self.order, other.order)
        if not same_order or (self.format, self.span) != (other.format, other.span):
            return None
        if self.scaling in (other.scaling, _WIDER.get(other.scaling)):
            return self
        return other if other.scaling is _WIDER.get(self.scaling) else None

    def with_columns(self, order: NDArray[np.intp]) -> "QuantScheme":
        """The scheme of a tensor whose column j is this one's column order[j]."""
        moved_to = np.argsort(order).astype(np.int32)
        if self.order is None:
            return replace(self, order=moved_to)
        return replace(self, order=np.where(self.order < 0, self.order, moved_to[self.order]))
