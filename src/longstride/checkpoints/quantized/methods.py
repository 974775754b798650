"""Reads a checkpoint's quantisation method, and presents each quantised module as one matrix."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from longstride.checkpoints.config import Config
from longstride.checkpoints.quantized.awq import Awq
from longstride.checkpoints.quantized.compressed_tensors import read_compressed_tensors
from longstride.checkpoints.quantized.float8 import Float8
from longstride.checkpoints.quantized.gptq import Gptq
from longstride.checkpoints.quantized.module import Module, QuantMethod, unsupported
from longstride.checkpoints.quantized.mxfp4 import Mxfp4
from longstride.checkpoints.safetensors_file import SafetensorsFile
from longstride.checkpoints.tensor import Tensor

# Where older checkpoints keep what is not in config.json, and the method that each file implies.
QUANTIZER_CONFIGS = {"quantize_config.json": "gptq", "quant_config.json": "awq"}

# How a checkpoint stores its packed integers and its small floats. It may have either, both or neither.
Methods = tuple[QuantMethod | None, Float8 | Mxfp4 | None]

_READERS: dict[str, Callable[[Config], Methods]] = {
    "gptq": lambda settings: (Gptq.read(settings), None),
    "awq": lambda settings: (Awq.read(settings), None),
    "compressed-tensors": read_compressed_tensors,
    "fp8": lambda settings: (None, Float8.read(settings)),
    "mxfp4": lambda _: (None, Mxfp4()),
    "fbgemm_fp8": lambda settings: (None, Float8.read(settings)),
}
_CACHE_SCALES = (
    ".k_scale",
    ".v_scale",
    ".kv_scale",
    ".q_scale",
    ".prob_scale",
)  # for another engine's 8-bit cache


def read_method(config: Config, folder: Path) -> Methods:
    """Reads a model's quantisation method, if it has one. A refusal comes before the weights download."""
    for parent in (config, config.section("text_config")):
        for key in ("quantization_config", "compression_config"):
            if key in parent:
                return _read(parent.section(key), f"a {key} that names no method")
    for file, method in QUANTIZER_CONFIGS.items():
        if (folder / file).exists():
            return _read(Config.read(folder / file), method)
    return None, None


def present_tensors(
    model: str, methods: Methods, file_of: Mapping[str, SafetensorsFile]
) -> tuple[dict[str, Callable[[], Tensor]], set[str]]:
    """Returns a maker of each tensor (`<module>.weight` for a module's parts), and the spare ones' names."""
    method, floats = methods
    tensors, used = floats.present(model, file_of) if floats else ({}, set())
    modules: dict[str, Module] = {}
    for name, file in file_of.items():
        if name in used:
            continue
        prefix, _, part = name.rpartition(".")
        # Scales beside an ordinary weight are not a quantised module's, unless its codes are there too.
        if (
            method
            and part in method.parts
            and (f"{prefix}.weight" not in file_of or f"{prefix}.{method.parts[0]}" in file_of)
        ):
            modules.setdefault(prefix, Module(model, prefix, file_of))
        else:
            tensors[name] = partial(file.tensor, name)
    spare = {name for name in tensors if name.endswith(_CACHE_SCALES) and (method or floats)}
    if method is None:
        return tensors, spare
    method.check(list(modules.values()))
    for prefix, module in modules.items():
        tensors[f"{prefix}.weight"] = partial(method.matrix, module)
        # AutoGPTQ gave a bias of zeros to modules that had none.
        if "bias" in module and not tensors[f"{prefix}.bias"]().to_float32().any():
            spare.add(f"{prefix}.bias")
    return tensors, spare


def _read(settings: Config, default_method: str) -> Methods:
    method = settings.text("quant_method", settings.text("method", default_method))
    if method.lower() not in _READERS:
        raise unsupported(settings, method)
    # GPTQModel's options that change the arithmetic around the weights.
    if settings.get("rotation"):
        raise unsupported(settings, f"{method} and rotated activations")
    if settings.get("activation"):
        raise unsupported(settings, f"{method} and quantised activations")
    return _READERS[method.lower()](settings)
