"""GPTQ: codes packed along the inputs, and zeros that version 1 stores less one."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from longstride.checkpoints.config import Config
from longstride.checkpoints.quantized.integers import Indices, IntegerMatrix, Words, all_equal, unpack
from longstride.checkpoints.quantized.module import (
    FLOATS,
    INTEGERS,
    WORDS,
    Module,
    has_overrides,
    read_group_size,
    unsupported,
    words_for,
)
from longstride.checkpoints.tensor import Bytes
from longstride.errors import ModelError

_BITS = (2, 3, 4, 8)
_LABELS = {1: "gptq", 2: "gptq_v2"}
_SAMPLED_MODULES = 12
_SAMPLED_ROWS = 128


@dataclass(frozen=True)
class Gptq:
    source: str
    version: int
    bits: int
    group_size: int
    symmetric: bool
    act_order: bool
    varies: bool  # by module, whose shapes then tell its bits
    borrows: bool  # version 1's zeros were made by subtracting from whole words

    parts = ("qweight", "qzeros", "scales", "g_idx")

    @classmethod
    def read(cls, settings: Config) -> "Gptq":
        labels = {settings.text(key).lower() for key in ("checkpoint_format", "format") if key in settings}
        if settings.flag("is_marlin_format", False):
            labels = {"marlin"}
        if others := labels.difference(_LABELS.values()):
            raise unsupported(settings, f"GPTQ in the '{min(others)}' layout")
        if (bits := settings.integer("bits", 4)) not in _BITS:
            raise unsupported(settings, f"{bits}-bit GPTQ")
        if (words := settings.text("pack_dtype", "int32")) != "int32":
            raise unsupported(settings, f"GPTQ packed into {words}")
        tools = settings.section("meta").get("quantizer")
        return cls(
            settings.source,
            version=2 if _LABELS[2] in labels else 1,
            bits=bits,
            group_size=read_group_size(settings, "group_size"),
            symmetric=settings.flag("sym", True),
            act_order=settings.flag("desc_act", False),
            varies=has_overrides(settings),
            borrows="gptqmodel" in str(tools).lower(),
        )

    def matrix(self, module: Module) -> IntegerMatrix:
        scales = module.array("scales", FLOATS, (None, None))
        groups, rows = scales.shape
        codes = module.array("qweight", WORDS, (None, rows))
        indexed = "g_idx" in module or self.act_order or self.varies
        columns = len(module.array("g_idx", INTEGERS, (None,))) if indexed else len(codes) * 32 // self.bits
        fitting = [bits for bits in _BITS if self.varies and words_for(columns, bits) == len(codes)]
        bits = fitting[0] if len(fitting) == 1 else self.bits
        module.array("qweight", WORDS, (words_for(columns, bits), rows))
        stored = module.array("qzeros", WORDS, (groups, words_for(rows, bits)))
        if indexed:
            group_of = module.group_index("g_idx", columns, groups)
        else:
            group_of = module.even_groups(columns, self.group_size, groups)

        # What a symmetric module's zeros read in each version.
        middle = {2: 1 << (bits - 1), 1: (1 << (bits - 1)) - 1}
        zeros = stored.read().view("<u4")
        if self.symmetric and all_equal(zeros, bits, rows, middle[self._other_version]):
            raise self._mislabelled(f"the zero points of '{module.name}' are those")
        centred = all_equal(zeros, bits, rows, middle[self.version])
        return IntegerMatrix(
            f"{module.name}.weight",
            (rows, columns),
            (codes, stored, scales),
            bits,
            codes=lambda chosen: codes.whole().view("<u4").take(chosen, axis=1).T,
            zeros=None if centred else lambda chosen: self._zeros(stored.whole().view("<u4"), bits, chosen),
            scales=lambda chosen: scales.whole().T[chosen],
            group_of=group_of,
        )

    def check(self, modules: Sequence[Module]) -> None:
        """Refuses asymmetric zeros of the wrong version, whose weights average a whole step and not 0."""
        if self.symmetric:
            return
        other = replace(self, version=self._other_version)
        samples = []
        for module in modules[:: -(-len(modules) // _SAMPLED_MODULES) or 1]:
            with suppress(ModelError):  # it is reported if the model reads that module
                matrices = self.matrix(module), other.matrix(module)
                rows = np.arange(min(_SAMPLED_ROWS, matrices[0].row_count))
                samples.append([matrix.levels(rows).mean(axis=1) for matrix in matrices])
        if not samples:
            return
        as_labelled, otherwise = np.concatenate(samples, axis=1)
        mean, other_mean = abs(as_labelled.mean()), abs(otherwise.mean())
        standard_error = as_labelled.std() / np.sqrt(len(as_labelled))
        if other_mean < 0.25 and mean > max(0.75, 6 * standard_error):
            raise self._mislabelled("its weights are centred only with the zero points")

    @property
    def _other_version(self) -> int:
        return 3 - self.version

    def _zeros(self, stored: Words, bits: int, rows: Indices) -> Bytes:
        if self.version == 2:
            return unpack(stored, bits, rows).T
        largest = (1 << bits) - 1
        # The two ways back differ only after a zero of 0, which GPTQModel lets borrow from its neighbour.
        if self.borrows and bits != 3:
            return unpack(stored + np.uint32(0xFFFFFFFF // largest), bits, rows).T
        return (unpack(stored, bits, rows).T + np.uint8(1)) & np.uint8(largest)

    def _mislabelled(self, evidence: str) -> ModelError:
        return ModelError(
            f"{self.source} labels the model as GPTQ v{self.version}, but {evidence} of "
            f"v{self._other_version}, so every weight would be off by a step. "
            f"Set 'checkpoint_format', and 'format' if it is there, to '{_LABELS[self._other_version]}'."
        )
