"""GPTQ, AWQ, compressed-tensors and FP8: safetensors checkpoints whose matrices are quantised."""

from longstride.checkpoints.quantized.methods import QUANTIZER_CONFIGS, present_tensors, read_method

__all__ = ["QUANTIZER_CONFIGS", "present_tensors", "read_method"]
