"""Quantisation schemes: how a tensor's codes map onto the weight formats of kernels/layout.h."""

from dataclasses import dataclass, replace
from typing import assert_never

import numpy as np
from numpy.typing import NDArray

from longstride._native import Format, Scaling

# What `--weights` may ask for, narrowest first.
WEIGHT_FORMATS = tuple(each.name for each in sorted(Format, key=lambda each: each.bits) if each.rounds)

_LARGEST_SCALE = 65504.0  # a half's limit, far above any real scale
_WIDER = {Scaling.half: Scaling.single, Scaling.half_zero: Scaling.single_zero}


def format_for(bits: int) -> Format:
    """The narrowest format that holds codes of `bits` bits under a float scale. q5 and q6 take none."""
    fitting = (each for each in Format if each.integer and each.rounds and each.bits >= bits)
    return min(fitting, key=lambda each: each.bits)


def centring_shift(bits: int) -> int:
    """The number that moves the middle code of `bits` bits to level 0 of the format that holds it."""
    return (1 << format_for(bits).bits - 1) - (1 << bits - 1)


@dataclass(frozen=True, eq=False)
class QuantScheme:
    """How the kernels hold a quantised tensor's codes and scales without rounding them again.

    Each of `fields` is a number of bits and, for each packed column, where they lie in a row of codes. Joined
    from the low bits up and with `shift` added, they make the kernels' code. Packed column i is the tensor's
    column `order[i]`, or padding where that is -1. With no order, they are the tensor's own.
    """

    format: Format
    scaling: Scaling
    span: int
    fields: tuple[tuple[int, NDArray[np.int32]], ...]
    shift: int = 0
    order: NDArray[np.int32] | None = None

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

    def is_sound(self, scaling: NDArray[np.uint8]) -> bool:
        """Whether every number in some rows' scaling is finite, and of a size that products can bear."""
        match self.scaling:
            case Scaling.single | Scaling.single_zero:
                return bool((np.abs(scaling.view("<f4")) <= _LARGEST_SCALE).all())
            case Scaling.half | Scaling.half_zero | Scaling.half_minimum:
                halves = scaling.view("<u2")
            case Scaling.two_level:
                halves = scaling.view("<u2").reshape(-1, 8)[:, :2]
            case Scaling.two_level_signed:
                halves = scaling.view("<u2").reshape(-1, 9)[:, :1]
            case _:
                assert_never(self.scaling)
        return bool((halves & 0x7C00 != 0x7C00).all())  # the exponent of infinity and NaN
