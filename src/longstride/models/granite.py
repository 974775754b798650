"""Granite: Llama with a multiplier on the embeddings, the scores, each part's output and the logits."""

from dataclasses import replace

from longstride.checkpoints import Config
from longstride.errors import ModelError
from longstride.models import llama, settings
from longstride.models.block import Mlp
from longstride.models.decoder import Decoder


def read(config: Config) -> Decoder:
    def multiplier(key: str) -> float:
        return settings.factor(config, key) or 1.0

    model = llama.read(config).with_attention(scale=multiplier("attention_multiplier"))
    if config.text("position_embedding_type", "rope") != "rope":
        model = model.with_attention(rope=None)
    return replace(
        model.with_blocks(residual_scale=multiplier("residual_multiplier")),
        embedding_scale=multiplier("embedding_multiplier"),
        logit_scale=1 / multiplier("logits_scaling"),
    )


def read_hybrid(config: Config) -> Decoder:
    """Reads the dense models of Granite 4.0, which have the hybrids' config but neither Mamba nor experts."""
    if not set(config.texts("layer_types") or ["mamba"]) <= {"attention", settings.GLOBAL}:
        raise ModelError(f"{config.source}: Granite's Mamba layers, in 'layer_types', are not supported.")
    if config.integer("num_local_experts", 8, minimum=0):
        raise ModelError(f"{config.source}: Granite's experts, in 'num_local_experts', are not supported.")
    width, parts = config.integer("shared_intermediate_size", 1024), ("gate", "up", "output_linear")
    model = read(config.with_defaults(position_embedding_type="nope"))
    return model.with_blocks(feed_forward=Mlp(width, name="shared_mlp", parts=parts, joined="input_linear"))
