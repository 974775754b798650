"""Applies NVFP4's second level of scaling: a factor for each matrix, or for each expert."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from longstride.checkpoints.gguf_model.container import Container
from longstride.checkpoints.model_file import StoredArray
from longstride.checkpoints.tensor import BlockType, Bytes, DType, Rows, Tensor, widen
from longstride.errors import ModelError

_FOR_ACTIVATIONS = (".input_scale", ".k_scale", ".v_scale")  # to round them, which we do in our own way


def fold_scales(stored: Container, own: tuple[str, ...]) -> dict[str, Callable[[], Tensor]]:
    """Multiplies each `x.weight` by its `x.scale`. Scales named in `own` are the model's to read."""
    tensors = {name: read for name, read in stored.tensors.items() if not name.endswith(_FOR_ACTIVATIONS)}
    for name in stored.tensors:
        weight = name.removesuffix(".scale") + ".weight"
        if name.endswith(".scale") and not name.endswith(own) and weight in tensors:
            shape = stored.shapes[weight]
            if stored.shapes[name] not in ((1,), shape[:-2]):
                raise ModelError(
                    f"{stored.metadata.source}: {name!r:.80} must hold one number, or one for each expert."
                )
            tensors[weight] = partial(_scaled, tensors[weight], tensors.pop(name))
    return tensors


def _scaled(read: Callable[[], Tensor], read_factors: Callable[[], Tensor]) -> Tensor:
    source = read()
    return _Scaled(source.name, source.shape, source, read_factors().to_float32().ravel())


@dataclass(frozen=True, eq=False)
class _Scaled(Tensor):
    source: Tensor
    factors: NDArray[np.float32]  # each for an equal run of rows

    def stored_arrays(self) -> Iterable[StoredArray]:
        return self.source.stored_arrays()

    @property
    def block_type(self) -> BlockType | None:
        return self.source.block_type

    def read_floats(self, rows: Rows) -> tuple[DType, Bytes]:
        values = widen(*self.source.read_floats(rows))
        with np.errstate(all="ignore"):  # whoever uses the values reports those that are not finite
            values *= self.factors.repeat(self.row_count // len(self.factors))[rows, None]
        return "f32", values.view(np.uint8)
