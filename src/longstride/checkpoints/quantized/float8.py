"""FP8 checkpoints: 8-bit floats, times a scale for the tensor, for each row or for each block.

The kernels have no such format, so the weights are decoded exactly and then rounded like any floats.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
from numpy.typing import NDArray

from longstride.checkpoints.config import Config
from longstride.checkpoints.model_file import StoredArray
from longstride.checkpoints.quantized.module import FLOATS, Module, as_float32, unsupported
from longstride.checkpoints.safetensors_file import SafetensorsFile
from longstride.checkpoints.tensor import Bytes, DType, Rows, Tensor

Block = tuple[int, int]  # rows and columns

_MANTISSA_BITS = {"F8_E4M3": 3, "F8_E5M2": 2}
_POWERS_OF_TWO = ("F8_E8M0", "U8")  # scales that are an exponent alone, plus 127
# These follow the weight's own name. Despite its name, the first multiplies too.
_SCALES = ("_scale_inv", "_scale")
# For another engine to round activations with, which we do in our own way.
_FOR_ACTIVATIONS = (
    *(".input_scale", ".input_scale_ub", ".input_zero_point", ".output_scale"),
    *(".activation_scale", "_proj_activation_scale"),
)
_DECODED_WEIGHTS = 1 << 17  # at a time, so that they are scaled while they are in the processor's cache


@dataclass(frozen=True)
class Float8:
    blocks: frozenset[Block]  # those that the config names

    @classmethod
    def read(cls, settings: Config) -> "Float8":
        """Reads the `fp8` and `fbgemm_fp8` methods."""
        if (experts := settings.text("expert_dtype", "fp8")) != "fp8":
            raise unsupported(settings, f"fp8 and {experts} experts")
        return cls(frozenset([read_block(settings, "weight_block_size") or (128, 128)]))

    def present(
        self, model: str, file_of: Mapping[str, SafetensorsFile]
    ) -> tuple[dict[str, Callable[[], Tensor]], set[str]]:
        """Returns a maker of each FP8 matrix, and the names of all stored tensors that this accounts for."""
        matrices: dict[str, Callable[[], Tensor]] = {}
        used = {name for name in file_of if name.endswith(_FOR_ACTIVATIONS)}
        for name, file in file_of.items():
            if file.dtype(name) in _MANTISSA_BITS and not name.endswith("_zero_point"):
                prefix, _, part = name.rpartition(".")
                matrices[name] = partial(self._matrix, Module(model, prefix, file_of), part)
                used.update(name + suffix for suffix in ("", *_SCALES, "_zero_point"))
        return matrices, used

    def _matrix(self, module: Module, part: str) -> Tensor:
        codes = module.array(part, tuple(_MANTISSA_BITS))
        if len(codes.shape) < 2 or not codes.size:
            raise module.damaged(f"has '{part}' of shape {codes.shape}, which is no matrix")
        names = [part + suffix for suffix in _SCALES if part + suffix in module]
        if len(names) != 1:
            raise module.damaged(f"must have one of '{part}_scale_inv' and '{part}_scale'")
        zeros = f"{part}_zero_point"
        if zeros in module and module.array(zeros, (*_MANTISSA_BITS, *FLOATS, "I8")).read().any():
            raise module.damaged("has zero points, which FP8 weights cannot have")
        scales = module.array(names[0], (*FLOATS, *_POWERS_OF_TWO))
        *experts, rows, columns = codes.shape
        if (block := self._block(experts, rows, columns, scales.shape)) is None:
            raise module.damaged(
                f"has weights of shape {codes.shape} and scales of shape {scales.shape}, "
                "which no one block size of the config implies"
            )
        across = -(-columns // block[1])
        return _Float8Matrix(
            f"{module.name}.{part}",
            codes.shape,
            codes.reshape(codes.size // columns, columns),
            _MANTISSA_BITS[module.dtype(part)],
            scales.reshape(scales.size // across, across),
            block,
        )

    def _block(self, experts: list[int], rows: int, columns: int, scales: tuple[int, ...]) -> Block | None:
        """Finds what each scale covers. The shapes alone cannot say, as the last blocks may be cut short."""
        if math.prod(scales) == 1 or list(scales) in (experts, [*experts, 1]):
            return rows, columns
        if list(scales) == [*experts, rows]:
            return 1, columns
        fitting = {
            (min(height, rows), min(width, columns))
            for height, width in (*self.blocks, (1, columns), (rows, columns))
            if scales == (*experts, -(-rows // height), -(-columns // width))
        }
        return fitting.pop() if len(fitting) == 1 else None


def read_block(settings: Config, key: str) -> Block | None:
    match settings.integers(key, minimum=1):
        case []:
            return None
        case [rows, columns]:
            return rows, columns
    raise unsupported(settings, f"a '{key}' that is not two numbers")


@dataclass(frozen=True, eq=False)
class _Float8Matrix(Tensor):
    codes: StoredArray  # [row][column]
    mantissa_bits: int
    scales: StoredArray  # [row of blocks][block]. Each expert starts a row of blocks, unless one serves all
    block: Block

    def stored_arrays(self) -> Iterable[StoredArray]:
        return self.codes, self.scales

    def read_floats(self, rows: Rows) -> tuple[DType, Bytes]:
        (height, width), (expert_rows, columns) = self.block, self.shape[-2:]
        chosen = (
            np.arange(*rows.indices(self.row_count)) if isinstance(rows, slice) else rows % self.row_count
        )
        expert, row = np.divmod(chosen, expert_rows)
        stored = self.scales[(expert * -(-expert_rows // height) + row // height) % len(self.scales)]
        scales = _powers_of_two()[stored] if stored.dtype == np.uint8 else as_float32(stored)

        codes, values = self.codes[rows], np.empty((len(chosen), columns), np.float32)
        each = max(1, _DECODED_WEIGHTS // columns)
        with np.errstate(all="ignore"):  # whoever uses the values reports those that are not finite
            for part in (slice(first, first + each) for first in range(0, len(chosen), each)):
                # No code is outside the table, and "wrap" spares NumPy a check and a copy.
                _values(self.mantissa_bits).take(codes[part], out=values[part], mode="wrap")
                values[part] *= scales[part].repeat(width, axis=1)[:, :columns]
        return "f32", values.view(np.uint8)


@cache
def _values(mantissa_bits: int) -> NDArray[np.float32]:
    """The value of each code. E5M2 follows IEEE 754, and E4M3 has no infinity and one NaN for each sign."""
    exponent, mantissa = np.divmod(np.arange(128), 1 << mantissa_bits)
    bias = (1 << 6 - mantissa_bits) - 1
    significand = np.where(exponent > 0, mantissa + (1 << mantissa_bits), mantissa).astype(np.float32)
    values = np.ldexp(significand, exponent.clip(1) - bias - mantissa_bits)
    if mantissa_bits == 2:
        values[-4:] = np.inf, np.nan, np.nan, np.nan
    else:
        values[-1] = np.nan
    return np.concatenate([values, -values])


@cache
def _powers_of_two() -> NDArray[np.float32]:
    return np.array([*(math.ldexp(1, code - 127) for code in range(255)), math.nan], np.float32)
