"""The config of compressed-tensors, and its packed signed integers, stored plus half their range."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from longstride.checkpoints.config import Config
from longstride.checkpoints.model_file import StoredArray
from longstride.checkpoints.quantized.float8 import Block, Float8, read_block
from longstride.checkpoints.quantized.integers import Indices, IntegerMatrix, unpack
from longstride.checkpoints.quantized.module import (
    FLOATS,
    INTEGERS,
    WORDS,
    Module,
    read_group_size,
    unsupported,
    words_for,
)
from longstride.checkpoints.tensor import Bytes

_FORMAT = "pack-quantized"
_FLOAT8_FORMATS = ("float-quantized", "naive-quantized")  # older versions wrote the second


def read_compressed_tensors(settings: Config) -> tuple["CompressedTensors | None", Float8 | None]:
    """Reads how the config's groups store their modules: as packed integers, as FP8, or some as each."""
    layout = settings.text("format", "dense")
    if layout not in (_FORMAT, *_FLOAT8_FORMATS, "mixed-precision"):
        raise unsupported(settings, f"compressed-tensors' '{layout}' format")
    if (sparsity := settings.section("sparsity_config").text("format", "dense")) != "dense":
        raise unsupported(settings, f"compressed-tensors' '{sparsity}' format")
    if settings.get("transform_config"):
        raise unsupported(settings, "compressed-tensors' transforms")
    groups, integers, blocks = settings.section("config_groups"), [], []
    for group in map(groups.section, groups):
        if group.text("format", layout) in _FLOAT8_FORMATS:
            blocks.append(_float8_block(group))
        else:
            integers.append(_Weights.read(group, layout))
    floats = Float8(frozenset(filter(None, blocks))) if blocks else None
    return CompressedTensors(tuple(integers)) if integers or not floats else None, floats


def _float8_block(group: Config) -> Block | None:
    """Reads an FP8 group's block, which is None where a scale covers whole rows."""
    weights = group.section("weights")
    bits, kind = weights.integer("num_bits"), weights.text("type", "int")
    if (bits, kind) != (8, "float"):
        raise unsupported(group, f"compressed-tensors' unpacked {bits}-bit {kind} weights")
    strategy = weights.text("strategy", "tensor")
    if strategy == "group":
        return 1, weights.integer("group_size")
    if strategy not in ("tensor", "channel", "block"):
        raise unsupported(group, f"compressed-tensors' '{strategy}' strategy")
    return read_block(weights, "block_structure") if strategy == "block" else None


@dataclass(frozen=True)
class _Weights:
    """How one of the config's groups quantises its modules."""

    bits: int
    group_size: int
    symmetric: bool
    act_order: bool

    @classmethod
    def read(cls, group: Config, default_format: str) -> "_Weights":
        weights = group.section("weights")
        if (layout := group.text("format", default_format)) != _FORMAT:
            raise unsupported(group, f"compressed-tensors' '{layout}' format")
        bits, kind = weights.integer("num_bits"), weights.text("type", "int")
        if kind != "int" or bits > 8:
            raise unsupported(group, f"compressed-tensors' {bits}-bit {kind} weights")
        if group.get("input_activations") or group.get("output_activations"):
            raise unsupported(group, "compressed-tensors' quantised activations")
        size = read_group_size(weights, "group_size", -1)
        strategy = weights.text("strategy", "group")
        if strategy not in ("group", "channel", "tensor"):
            raise unsupported(group, f"compressed-tensors' '{strategy}' strategy")
        act_order = weights.get("actorder") in (True, "group", "dynamic")
        return cls(bits, size if strategy == "group" else -1, weights.flag("symmetric", True), act_order)

    def fits(self, columns: int, words: int, groups: int) -> bool:
        implied = 1 if self.group_size == -1 else -(-columns // self.group_size)
        return (words_for(columns, self.bits), implied) == (words, groups)


@dataclass(frozen=True)
class CompressedTensors:
    choices: tuple[_Weights, ...]

    parts = ("weight_packed", "weight_scale", "weight_shape", "weight_zero_point", "weight_g_idx")

    def matrix(self, module: Module) -> IntegerMatrix:
        rows, columns = module.array("weight_shape", INTEGERS, (2,)).read().tolist()
        codes = module.array("weight_packed", WORDS, (rows, None))
        scales = module.array("weight_scale", FLOATS)
        scales = (
            scales.reshape(1, 1) if scales.size == 1 else module.array("weight_scale", FLOATS, (rows, None))
        )
        groups = scales.shape[1]

        # The shapes say which of the config's groups a module is in, so its patterns need not be run.
        fitting = [choice for choice in self.choices if choice.fits(columns, codes.shape[1], groups)]
        if len({choice.bits for choice in fitting}) != 1:
            raise module.damaged(
                f"has {columns} inputs in {codes.shape[1]} words and {groups} groups, "
                "which no one of the config's groups implies"
            )
        bits = fitting[0].bits
        # Older versions stored an index of -1 where there was none.
        indexed = "weight_g_idx" in module and (module.array("weight_g_idx", INTEGERS).read() != -1).any()
        if indexed or all(choice.act_order for choice in fitting):
            group_of = module.group_index("weight_g_idx", columns, groups)
        else:
            group_of = module.even_groups(columns, fitting[0].group_size, groups)
        zeros, arrays = None, [codes, scales]
        if "weight_zero_point" in module or not any(choice.symmetric for choice in fitting):
            zeros, stored = _zeros(module, bits, rows, groups)
            arrays.append(stored)
        return IntegerMatrix(
            f"{module.name}.weight",
            (rows, columns),
            arrays,
            bits,
            codes=lambda chosen: codes[chosen].view("<u4"),
            zeros=zeros,
            scales=lambda chosen: scales[chosen % len(scales)],  # a whole tensor's scale serves every row
            group_of=group_of,
        )

    def check(self, modules: Sequence[Module]) -> None:
        pass


def _zeros(
    module: Module, bits: int, rows: int, groups: int
) -> tuple[Callable[[Indices], Bytes] | None, StoredArray]:
    """Returns a reader of some rows' zero points, unless all are the middle code, and the array it reads."""
    part = "weight_zero_point"
    stored = module.array(part, (*WORDS, "I8"))
    if stored.dtype != np.int8:
        words = module.array(part, WORDS, (words_for(rows, bits), groups))
        return lambda chosen: unpack(words.whole().view("<u4").T, bits, chosen).T, words
    # A whole tensor's zero is not packed, and older versions packed none.
    signed = stored.reshape(1, 1) if stored.size == 1 else module.array(part, ("I8",), (rows, groups))
    values, middle = signed.read(), 1 << (bits - 1)
    if not -middle <= int(values.min()) <= int(values.max()) < middle:
        raise module.damaged(f"has zero points that do not fit {bits} bits")

    def read(chosen: Indices) -> Bytes:
        shifted = signed[chosen % len(signed)].view(np.uint8) + np.uint8(middle)
        return np.broadcast_to(shifted, (len(chosen), groups))

    return (read if values.any() else None), signed
