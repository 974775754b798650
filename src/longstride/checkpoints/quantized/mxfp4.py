"""MXFP4, as gpt-oss stores its experts: 4-bit floats, with a power of two for every 32 of them."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from longstride._native import GROUP, Format, Scaling
from longstride.checkpoints.model_file import StoredArray
from longstride.checkpoints.quantized.module import Module
from longstride.checkpoints.safetensors_file import SafetensorsFile
from longstride.checkpoints.scheme import QuantScheme
from longstride.checkpoints.tensor import Bytes, DType, Rows, Tensor, TransposedTensor

_CODES, _SCALES = "_blocks", "_scales"  # these follow the weight's own name
_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
_LEVELS = np.concatenate([_MAGNITUDES, -_MAGNITUDES])


class Mxfp4:
    def present(
        self, model: str, file_of: Mapping[str, SafetensorsFile]
    ) -> tuple[dict[str, Callable[[], Tensor]], set[str]]:
        """Returns a maker of each layer's experts, and the names of the stored tensors that these replace."""
        names = [name.removesuffix(_CODES) for name in file_of if name.endswith(_CODES)]
        matrices: dict[str, Callable[[], Tensor]] = {}
        for name in names:
            prefix, _, part = name.rpartition(".")
            matrices[name] = partial(_experts, Module(model, prefix, file_of), part)
        return matrices, {name + suffix for name in names for suffix in (_CODES, _SCALES)}


def _experts(module: Module, part: str) -> Tensor:
    codes = module.array(part + _CODES, ("U8",), (None, None, None, GROUP // 2))
    count, outputs, groups, _ = codes.shape
    scales = module.array(part + _SCALES, ("U8", "F8_E8M0"), (count, outputs, groups))
    name, rows = f"{module.name}.{part}", count * outputs
    arrays = codes.reshape(rows, groups * GROUP // 2), scales.reshape(rows, groups)
    # Unquantised, the same weights have their inputs first.
    return TransposedTensor.of(_Mxfp4Tensor(name, (count, outputs, groups * GROUP), *arrays))


@dataclass(frozen=True, eq=False)
class _Mxfp4Tensor(Tensor):
    codes: StoredArray  # two to a byte, the low half first
    scales: StoredArray  # each the exponent plus 127

    def stored_arrays(self) -> Iterable[StoredArray]:
        return self.codes, self.scales

    def read_floats(self, rows: Rows) -> tuple[DType, Bytes]:
        codes, exponents = _read(self.codes, rows), _read(self.scales, rows).astype(np.int32) - 127
        levels = _LEVELS[np.stack([codes & 15, codes >> 4], axis=-1)].reshape(*exponents.shape, GROUP)
        with np.errstate(all="ignore"):  # whoever uses the values reports those that are not finite
            values = np.ldexp(levels, exponents[..., None])
        return "f32", values.reshape(len(codes), self.shape[-1]).view(np.uint8)

    @property
    def scheme(self) -> QuantScheme:
        return _scheme(self.shape[-1])

    def read_quantized(self, rows: Rows) -> tuple[Bytes, Bytes]:
        scales = _read(self.scales, rows)
        return _read(self.codes, rows), np.pad(
            scales, ((0, 0), (0, -scales.shape[1] % Scaling.exponent.span))
        )


@cache
def _scheme(columns: int) -> QuantScheme:
    positions = 4 * np.arange(columns, dtype=np.int32)
    return QuantScheme(Format.fp4, Scaling.exponent, Scaling.exponent.span, ((4, positions),))


def _read(array: StoredArray, rows: Rows) -> Bytes:
    """Reads some rows in one call. A gate is every other row, and a call for each would slow the load."""
    if isinstance(rows, slice) or not len(rows):
        return array[rows]
    first = int(rows.min())
    return array[first : int(rows.max()) + 1][rows - first]
