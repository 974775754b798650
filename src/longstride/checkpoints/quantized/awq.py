"""AWQ's GEMM layout: 4-bit codes and zeros, both packed along the outputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from longstride.checkpoints.config import Config
from longstride.checkpoints.model_file import StoredArray
from longstride.checkpoints.quantized.integers import Indices, IntegerMatrix, Words, all_equal, unpack
from longstride.checkpoints.quantized.module import (
    FLOATS,
    WORDS,
    Module,
    has_overrides,
    read_group_size,
    unsupported,
)
from longstride.checkpoints.tensor import Bytes

_BITS = 4
_NIBBLE_OF = np.array([0, 4, 1, 5, 2, 6, 3, 7])  # each of a word's eight outputs


@dataclass(frozen=True)
class Awq:
    group_size: int
    has_zeros: bool
    varies: bool  # by module, whose shapes then tell its group size

    parts = ("qweight", "qzeros", "scales")

    @classmethod
    def read(cls, settings: Config) -> "Awq":
        for key in ("version", "format", "checkpoint_format"):
            if (layout := settings.text(key, "gemm").lower()) != "gemm":
                raise unsupported(settings, f"AWQ in the '{layout}' layout")
        if settings.text("backend", "") == "llm-awq":
            raise unsupported(settings, "AWQ in the 'llm-awq' layout")
        if (bits := settings.integer("bits", settings.integer("w_bit", _BITS))) != _BITS:
            raise unsupported(settings, f"{bits}-bit AWQ")
        group_size = read_group_size(settings, "group_size", read_group_size(settings, "q_group_size"))
        return cls(group_size, settings.flag("zero_point", True), has_overrides(settings))

    def matrix(self, module: Module) -> IntegerMatrix:
        codes = module.array("qweight", WORDS, (None, None))
        columns, rows = len(codes), 8 * codes.shape[1]
        scales = module.array("scales", FLOATS, (None, rows))
        groups = len(scales)
        group_size = columns // groups if self.varies and columns % groups == 0 else self.group_size
        group_of = module.even_groups(columns, group_size, groups)
        zeros, arrays = None, [codes, scales]
        if self.has_zeros or "qzeros" in module:
            stored = module.array("qzeros", WORDS, (groups, rows // 8))
            arrays.append(stored)
            if not all_equal(stored.read().view("<u4"), _BITS, rows, 8):
                zeros = partial(_zeros, stored)
        return IntegerMatrix(
            f"{module.name}.weight",
            (rows, columns),
            arrays,
            _BITS,
            partial(_codes, codes),
            zeros,
            lambda chosen: scales.whole().T[chosen],
            group_of,
        )

    def check(self, modules: Sequence[Module]) -> None:
        pass


def _zeros(stored: StoredArray, rows: Indices) -> Bytes:
    return unpack(stored.whole().view("<u4"), _BITS, rows // 8 * 8 + _NIBBLE_OF[rows % 8]).T


def _codes(stored: StoredArray, rows: Indices) -> Words:
    """Repacks some rows along the inputs, by transposing squares of 8 by 8 nibbles."""
    wanted, place = np.unique(rows // 8, return_inverse=True)
    words = np.pad(stored.whole().view("<u4").take(wanted, axis=1), ((0, -len(stored) % 8), (0, 0)))
    squares = words.reshape(len(words) // 8, 8, len(wanted)).transpose(1, 2, 0).copy()
    for side, mask in ((4, 0x0000FFFF), (2, 0x00FF00FF), (1, 0x0F0F0F0F)):
        upper, lower = squares.reshape(4 // side, 2, side * squares[0].size).swapaxes(0, 1)
        difference = ((upper >> 4 * side) ^ lower) & mask
        lower ^= difference
        upper ^= difference << 4 * side
    return np.asarray(squares[_NIBBLE_OF[rows % 8], place])
