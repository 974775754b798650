"""The vision encoders. Each file says how its family cuts a picture into tiles, and records their pass."""

from collections.abc import Callable

from longstride.checkpoints import Config
from longstride.errors import ModelError
from longstride.models.vision import gemma3, gemma4, qwen3_5, smolvlm
from longstride.models.vision.encoder import VisionEncoder

_READERS: dict[str, Callable[[Config, Config], VisionEncoder]] = {
    "idefics3": smolvlm.read,
    "smolvlm": smolvlm.read,
    "gemma3": gemma3.read,
    "gemma4": gemma4.read,
    "gemma4_unified": gemma4.read_unified,
    "qwen3_5": qwen3_5.read,
    "qwen3_5_moe": qwen3_5.read,
}


def read_vision(config: Config, processor: Config) -> VisionEncoder:
    """Reads a model's encoder. `processor` is its image processor's config."""
    if (read := _READERS.get(name := config.text("model_type"))) is None:
        raise ModelError(f"The vision encoder of '{name}' is not supported.")
    return read(config, processor)
