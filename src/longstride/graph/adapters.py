"""Fits a LoRA adapter to a recorded pass: finds the product that each update belongs to, and its place there.

A checkpoint presents its matrices with transformers' names and order, whatever its format has fused or
permuted, and an update reads a product's input as it is. So nothing here depends on the format.
"""

import re
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from longstride import _native
from longstride.checkpoints import Tensor
from longstride.checkpoints.adapter import Adapter, Update
from longstride.checkpoints.adapter_config import MERGE_ADVICE
from longstride.checkpoints.packing import StackedWeights, damaged
from longstride.errors import ModelError
from longstride.graph.recorder import Graph
from longstride.graph.weights import text_name

# The parts of a multimodal model that text never passes through. Training on "all-linear" adapts them too.
_NOT_FOR_TEXT = re.compile(
    r"(model\.)?(vision_|visual\.|audio_|embed_(vision|audio)\.|multi_modal_projector\.|connector\.)"
)
# How far a row may lie from its copy, as a share of its length: after a cast to bf16, and after quantising.
_CAST_ERROR, _QUANTIZED_ERROR = 0.01, 0.4


class LoadedAdapter(NamedTuple):
    """An adapter of a program: the number by which a span picks it, and the digest of what it computes."""

    number: int
    digest: str
    changes_vision: bool = False  # it has updates of the vision encoder, which are not applied


class _Place(NamedTuple):
    stack: StackedWeights
    first_row: int
    tensor: Tensor


@dataclass(frozen=True, eq=False)
class FittedAdapter:
    """An adapter that fits a graph. Each update comes with its product, and the row at which it starts."""

    adapter: Adapter
    updates: list[tuple[StackedWeights, int, Update]]

    @property
    def changes_vision(self) -> bool:
        names = (text_name(f"{module}.") for module in self.adapter.updates)
        return any(_NOT_FOR_TEXT.match(name) and "audio" not in name for name in names)

    @property
    def packed_bytes(self) -> int:
        return sum(_native.LowRank.packed_bytes(update.rank, *update.shape) for *_, update in self.updates)

    def pack(self, runtime: _native.Runtime) -> list[tuple[StackedWeights, int, _native.LowRank]]:
        """Returns each update in native form, with its product and the panel at which it starts."""
        packed = []
        for stack, row, update in self.updates:
            a, b = update.a.to_float32().ravel(), update.b.to_float32().ravel()
            for tensor, values in ((update.a, a), (update.b, b)):
                tensor.release()
                if not (np.abs(values) <= np.finfo(np.float16).max).all():
                    raise damaged(tensor)
            packed.append(
                (stack, row // _native.PANEL, _native.LowRank(runtime, update.rank, a, b, update.scale))
            )
        self.adapter.require_unchanged()
        return packed


def fit_adapter(adapter: Adapter, graph: Graph) -> FittedAdapter:
    """Raises unless every update that text would pass through has a matrix of its shape in the graph."""
    weights, places = graph.weights, _places(graph)
    base = f" It was made for {adapter.config.base}." if adapter.config.base else ""
    misfit = f"The adapter {adapter.name} does not fit {weights.model}"
    found: dict[str, Update] = {}
    for module, update in adapter.updates.items():
        name = text_name(f"{module}.").removesuffix(".")
        if _NOT_FOR_TEXT.match(name) or weights.is_ignored(f"{name}.weight"):
            continue
        if ".experts." in name or name.endswith(".experts"):
            raise ModelError(
                f"The adapter {adapter.name} changes experts, as in '{module}', which is not supported. "
                f"{MERGE_ADVICE}"
            )
        if name not in places:
            raise ModelError(f"{misfit}, which has no linear layer '{module}'.{base}")
        if (own := places[name].tensor).shape != update.shape:
            raise ModelError(
                f"{misfit}: its '{module}' has shape {update.shape}, and the model's {own.shape}.{base}"
            )
        if update.base is not None and not _is_copy(update.base, own):
            raise ModelError(f"{misfit}: it holds other base weights for '{module}'. {MERGE_ADVICE}")
        if found.setdefault(name, update) is not update:
            raise ModelError(f"The adapter {adapter.name} holds two updates of '{name}'.")
    if not found:
        raise ModelError(f"{misfit}: it changes nothing that text passes through.{base}")
    # In the order of the pass, so that they lie in memory as it reads them.
    return FittedAdapter(
        adapter, [(*place[:2], found[name]) for name, place in places.items() if name in found]
    )


def _places(graph: Graph) -> dict[str, _Place]:
    """Returns the matrices that the graph multiplies by, under their modules' names."""
    names, places = graph.weights.matrix_names(), {}
    for stack in (stack for op in graph.ops if op.kind == "linear" for stack in op.weights()):
        for tensor, start in zip(stack.tensors, stack.starts, strict=True):
            if name := names.get(tensor):  # a head's matrices come from another checkpoint
                places["lm_head" if name == "model.embed_tokens" else name] = _Place(stack, start, tensor)
    return places


def _is_copy(copy: Tensor, own: Tensor) -> bool:
    """Whether two matrices differ only by rounding. Adding tokens before training changes their rows."""
    if copy.shape != own.shape:
        return False
    error = _CAST_ERROR if own.scheme is None and own.block_type is None else _QUANTIZED_ERROR
    for rows in own.blocks():
        theirs, ours = copy.rows(rows).to_float32(), own.rows(rows).to_float32()
        if not (np.linalg.norm(theirs - ours, axis=1) <= error * np.linalg.norm(theirs, axis=1)).all():
            return False
    copy.release()
    return True
