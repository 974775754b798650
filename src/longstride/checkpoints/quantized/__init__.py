"""GPTQ, AWQ and compressed-tensors: safetensors checkpoints whose matrices are packed integers."""

from longstride.checkpoints.quantized.methods import QUANTIZER_CONFIGS, present_tensors, read_method

__all__ = ["QUANTIZER_CONFIGS", "present_tensors", "read_method"]
