"""A checkpoint's text model, as the matrices and vectors that graphs ask for."""

import re
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from longstride import _native
from longstride.checkpoints import Checkpoint, Tensor
from longstride.checkpoints.packing import StackedWeights, damaged, stack
from longstride.errors import ModelError
from longstride.identity import fingerprint

ExpertTensors: TypeAlias = tuple[Tensor, Tensor, Tensor]  # its gate, up and down projections
PROJECTIONS = "gate_proj", "up_proj", "down_proj"  # their usual names

# Where multimodal checkpoints keep their text model.
_NESTED = re.compile(
    r"^(?:model\.language_model|model\.text_model|language_model\.model)\.|^language_model\.(?=lm_head\.)"
)
_BESIDE_NESTED = ("lm_head.", "mtp.")
_REDUNDANT = "rotary_emb.inv_freq"  # some exporters store it, though it follows from the config
_COMPUTED = "A_log"  # GGUF stores -exp of it, so it comes back rounded. Stored fingerprints leave it out


def text_name(name: str) -> str:
    """Returns the name that a tensor of a multimodal model would have in a text-only one."""
    return _NESTED.sub("" if "lm_head." in name else "model.", name)


class Weights:
    """A model's tensors, under a text-only checkpoint's names. Matrices go by those less `.weight`."""

    def __init__(self, checkpoint: Checkpoint, weight_format: _native.Format | None) -> None:
        self.model = checkpoint.name
        self.checkpoint = checkpoint
        self._format = weight_format
        names = checkpoint.tensor_names
        if any(map(_NESTED.match, names)):  # the rest is for images and sound
            names = [name for name in names if _NESTED.match(name) or name.startswith(_BESIDE_NESTED)]
        self._stored_as = {text_name(name): name for name in names}
        self._unread = {name: None for name in self._stored_as if not name.endswith(_REDUNDANT)}
        self._stacks: dict[tuple[str, ...], list[StackedWeights]] = {}
        self._ignored: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self._stored_as

    def tensor(self, name: str, *shape: int) -> Tensor:
        self._unread.pop(name, None)
        return self.checkpoint.tensor(self._stored_as.get(name, name), shape)

    def vector(self, name: str, *shape: int) -> NDArray[np.float32]:
        tensor = self.tensor(name, *shape)
        values = tensor.to_float32()
        if not np.isfinite(values).all():
            raise damaged(tensor)
        return values

    def stacks(
        self, rows: dict[str, int], columns: int, *, vocabulary: bool = False, precise: bool = False
    ) -> list[StackedWeights]:
        """Stacks matrices that read one input. Asking again gives the same, so that graphs share them."""
        key = tuple(rows)
        if key not in self._stacks:
            tensors = [self.tensor(f"{name}.weight", count, columns) for name, count in rows.items()]
            self._stacks[key] = self.stack(tensors, vocabulary=vocabulary, precise=precise)
        return self._stacks[key]

    def stack(
        self, tensors: list[Tensor], *, vocabulary: bool = False, precise: bool = False
    ) -> list[StackedWeights]:
        return stack(tensors, _native.Format.bf16 if precise else self._format, vocabulary=vocabulary)

    def matrix_names(self) -> dict[Tensor, str]:
        """Returns the name by which each tensor of `stacks` was asked for."""
        return {
            tensor: name
            for names, stacks in self._stacks.items()
            for name, tensor in zip(names, (each for one in stacks for each in one.tensors), strict=True)
        }

    def output_name(self, *shape: int, tied: bool) -> str:
        """Names the output head's matrix. A tied one is the embedding, unless another is stored for it."""
        name, tied_to = "lm_head", "model.embed_tokens"
        if not tied or (name,) in self._stacks:
            return name
        if f"{name}.weight" not in self._unread:
            return tied_to
        head, table = (self.tensor(f"{each}.weight", *shape) for each in (name, tied_to))
        return tied_to if head.same_bytes(table) else name

    def fingerprint(self) -> str:
        """Returns the fingerprint of the embedding and the layers, which trained heads store."""
        names = (
            n for n in self._stored_as if n.startswith("model.") and not n.endswith((_REDUNDANT, _COMPUTED))
        )
        return fingerprint(self.checkpoint.tensor(self._stored_as[name]) for name in sorted(names))

    def experts(
        self, name: str, count: int, outer: int, inner: int, parts: Sequence[str] = PROJECTIONS
    ) -> list[ExpertTensors]:
        """Finds each expert's projections, stored fused, or apart under the names in `parts`."""
        if f"{name}.gate_up_proj" in self:
            both = self.tensor(f"{name}.gate_up_proj", count, 2 * inner, outer).split(2 * count)
            downs = self.tensor(f"{name}.down_proj", count, outer, inner).split(count)
            return list(zip(both[::2], both[1::2], downs, strict=True))
        gates, ups, downs = (
            [self.tensor(f"{name}.{index}.{part}.weight", *shape) for index in range(count)]
            for part, shape in zip(parts, [(inner, outer), (inner, outer), (outer, inner)], strict=True)
        )
        return list(zip(gates, ups, downs, strict=True))

    def stack_experts(self, tensors: Sequence[ExpertTensors]) -> list[tuple[StackedWeights, ...]]:
        """Stacks each expert's gate on its up, unless some expert's two differ in their schemes."""
        experts = [(*self.stack([gate, up]), *self.stack([down])) for gate, up, down in tensors]
        if any(len(stacks) > 2 for stacks in experts):
            experts = [tuple(self.stack([tensor])[0] for tensor in own) for own in tensors]
        return experts

    def is_ignored(self, name: str) -> bool:
        """Whether a tensor of this name would have no part in the model's answers."""
        return name.startswith(tuple(self._ignored))

    def ignore(self, *prefixes: str) -> None:
        self._ignored.update(prefixes)
        self._unread = {name: None for name in self._unread if not name.startswith(prefixes)}

    def require_all_read(self) -> None:
        """Refuses a checkpoint with an unread tensor, whose config must describe another model."""
        for name in self._unread:
            raise ModelError(
                f"{self.model} has a tensor '{self._stored_as[name]}' for which its config has no place."
            )
