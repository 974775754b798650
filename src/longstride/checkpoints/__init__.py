"""Finds a model in a folder or on the Hugging Face Hub, and reads its settings and tensors."""

from longstride.checkpoints.checkpoint import Checkpoint
from longstride.checkpoints.config import Config
from longstride.checkpoints.gguf_model.checkpoint import GgufCheckpoint
from longstride.checkpoints.opening import open_checkpoint
from longstride.checkpoints.tensor import Tensor

__all__ = ["Checkpoint", "Config", "GgufCheckpoint", "Tensor", "open_checkpoint"]
