"""SmolLM3: Llama with no RoPE in every few layers."""

from longstride.checkpoints import Config
from longstride.errors import ModelError
from longstride.models import llama
from longstride.models.decoder import Decoder


def read(config: Config) -> Decoder:
    config = config.with_defaults(rope_theta=2e6, tie_word_embeddings=True)
    model = llama.read(config, default_positions=32768)
    layers, period = range(len(model.blocks)), config.integer("no_rope_layer_interval", 4)
    # Despite its name, the list has a 1 for each layer that does rotate.
    rotates = config.integers("no_rope_layers") or [(index + 1) % period for index in layers]
    if len(rotates) < len(layers):
        raise ModelError(
            f"{config.source}: 'no_rope_layers' must have a value for each of {len(layers)} layers."
        )
    unrotated = [index for index in layers if not rotates[index]]
    model = model.with_attention(unrotated, rope=None)
    if "layer_types" in config:
        return llama.with_window(model, config)
    slides = config.flag("use_sliding_window", False)
    return model.with_attention(unrotated, window=config.integer("sliding_window", None) if slides else None)
