"""Small GPTQ, AWQ and compressed-tensors checkpoints, packed a bit at a time as the formats define."""

import json
from dataclasses import dataclass

import numpy as np
from safetensors.numpy import load_file, save_file

from tests.support.models import random_model


@dataclass(frozen=True)
class Rounded:
    bits: int
    codes: np.ndarray  # [output][input]
    zeros: np.ndarray  # [output][group], as are the scales
    scales: np.ndarray
    group_of: np.ndarray

    @property
    def weights(self):
        levels = (self.codes - self.zeros[:, self.group_of]).astype(np.float32)
        return levels * self.scales[:, self.group_of].astype(np.float32)


@dataclass(frozen=True)
class Scheme:
    method: str  # gptq, gptq_v2, awq or compressed-tensors
    bits: int = 4
    group_size: int = 32
    symmetric: bool = False
    shuffled: bool = False
    scale_type: str = "float16"

    def __str__(self):
        flags = [name for name in ("symmetric", "shuffled") if getattr(self, name)]
        return "-".join([self.method, f"w{self.bits}", f"g{self.group_size}", *flags, self.scale_type])

    def round(self, weights):
        """To the nearest level of each group's range."""
        columns, largest = weights.shape[1], 2**self.bits - 1
        group_of = np.arange(columns) // (columns if self.group_size == -1 else self.group_size)
        if self.shuffled:
            group_of = np.random.default_rng(columns).permutation(group_of)
        groups = [weights[:, group_of == group] for group in range(group_of.max() + 1)]
        low = np.stack([group.min(axis=1).clip(max=0) for group in groups], axis=1)
        high = np.stack([group.max(axis=1).clip(min=0) for group in groups], axis=1)
        if self.symmetric:
            high = np.maximum(high, -low)
            low = -high
        scales = ((high - low) / largest).astype(self.scale_type)
        zeros = np.full(low.shape, 2 ** (self.bits - 1)) if self.symmetric else np.rint(-low / scales)
        zeros = zeros.clip(0, largest).astype(int)
        codes = np.rint(weights / scales[:, group_of] + zeros[:, group_of]).clip(0, largest)
        return Rounded(self.bits, codes.astype(int), zeros, scales, group_of)

    def parts(self, rounded):
        codes, zeros, bits = rounded.codes, rounded.zeros, rounded.bits
        index = rounded.group_of.astype(np.int32)
        if self.method == "awq":
            interleaved = np.arange(len(codes)).reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].ravel()
            parts = {"qweight": pack(codes[interleaved].T, 4), "qzeros": pack(zeros[interleaved].T, 4)}
            return parts | {"scales": rounded.scales.T}
        if self.method == "compressed-tensors":
            parts = {"weight_packed": pack(codes, bits), "weight_shape": np.array(codes.shape)}
            parts |= {} if self.symmetric else {"weight_zero_point": pack(zeros.T, bits).T}
            return (
                parts | {"weight_scale": rounded.scales} | ({"weight_g_idx": index} if self.shuffled else {})
            )
        parts = {"qweight": pack(codes, bits).T, "qzeros": pack(zeros.T - (self.method == "gptq"), bits)}
        return parts | {"scales": rounded.scales.T, "g_idx": index}

    @property
    def config(self):
        shared = {"bits": self.bits, "group_size": self.group_size}
        if self.method == "awq":
            return shared | {"quant_method": "awq", "version": "gemm", "zero_point": not self.symmetric}
        if self.method == "compressed-tensors":
            weights = {
                "num_bits": self.bits,
                "type": "int",
                "symmetric": self.symmetric,
                "strategy": "channel",
            }
            weights |= {"strategy": "group", "group_size": self.group_size} if self.group_size > 0 else {}
            weights |= {"actorder": "group" if self.shuffled else None}
            groups = {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": None}}
            return {"quant_method": self.method, "format": "pack-quantized", "config_groups": groups}
        flags = {"sym": self.symmetric, "desc_act": self.shuffled}
        return shared | flags | {"quant_method": "gptq", "checkpoint_format": self.method}


def pack(values, bits):
    """Each row's values, modulo 2^bits, in int32 words from the low bits up."""
    stream = (values[..., None] >> np.arange(bits) & 1).reshape(len(values), -1)
    stream = np.pad(stream, ((0, 0), (0, -stream.shape[1] % 32)))
    return np.ascontiguousarray(np.packbits(stream, axis=1, bitorder="little")).view("<i4")


def write_tensors(folder, tensors, **config):
    folder.mkdir(exist_ok=True)
    path = folder / "config.json"
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | config))
    (folder / "model.safetensors").unlink(missing_ok=True)  # it may still be mapped
    save_file({name: np.ascontiguousarray(x) for name, x in tensors.items()}, folder / "model.safetensors")
    return folder


def quantized_model(folder, scheme, **config):
    """A random model with quantised projections, and its twin that stores the same weights as floats."""
    plain = random_model(folder / "plain", **config)
    floats = load_file(plain / "model.safetensors")
    packed = dict(floats)
    for name in [name for name in floats if name.endswith("_proj.weight")]:
        rounded = scheme.round(packed.pop(name))
        floats[name] = rounded.weights
        packed |= {name.removesuffix("weight") + part: x for part, x in scheme.parts(rounded).items()}
    quantized = write_tensors(
        random_model(folder / "packed", **config), packed, quantization_config=scheme.config
    )
    return quantized, write_tensors(plain, floats)
