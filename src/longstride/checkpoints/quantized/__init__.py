"""GPTQ, AWQ and compressed-tensors: safetensors checkpoints whose matrices are packed integers."""

from longstride.checkpoints.quantized.schemes import QUANTIZER_CONFIGS, present_tensors, read_scheme

__all__ = ["QUANTIZER_CONFIGS", "present_tensors", "read_scheme"]
