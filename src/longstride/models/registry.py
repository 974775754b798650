"""Finds a checkpoint's architecture, and checks that the two agree."""

from collections.abc import Callable
from typing import Protocol

from longstride.checkpoints import Checkpoint, Config
from longstride.errors import ModelError
from longstride.graph import Graph, Value
from longstride.models import llama, mistral, qwen2, qwen3


class Architecture(Protocol):
    @property
    def max_positions(self) -> int: ...

    def forward(self, g: Graph) -> Value:
        """Records the pass from tokens to the logits of the wanted rows. Runs once, at load."""


_READERS: dict[str, Callable[[Config], Architecture]] = {
    "llama": llama.read,
    "mistral": mistral.read,
    "ministral": mistral.read,
    "qwen2": qwen2.read,
    "qwen3": qwen3.read,
}

_REDUNDANT = "rotary_emb.inv_freq"  # some exporters store it, though it follows from the config


def read_architecture(config: Config) -> Architecture:
    name = config.text("model_type")
    if name not in _READERS:
        raise ModelError(
            f"The architecture '{name}' is not supported. Longstride runs {', '.join(_READERS)}."
        )
    return _READERS[name](config)


def record(architecture: Architecture, checkpoint: Checkpoint, graph: Graph) -> Value:
    """The architecture's logits. A tensor left unread means that the config describes another model."""
    logits = architecture.forward(graph)
    for name in checkpoint.tensor_names:
        if name not in graph.tensors_read and not name.endswith(_REDUNDANT):
            raise ModelError(f"{checkpoint.name} has a tensor '{name}' for which its config has no place.")
    return logits
