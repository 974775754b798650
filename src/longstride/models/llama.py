"""Llama, which most other families vary."""

from collections.abc import Callable

from longstride.checkpoints import Config
from longstride.models import settings
from longstride.models.block import Attention, Block, Mlp, Norm
from longstride.models.decoder import Decoder
from longstride.models.rope import Rope, read_rope


def read(
    config: Config,
    *,
    default_head_size: int | None = None,
    default_positions: int = 2048,
    rope_reader: Callable[[Config, int, int], Rope] = read_rope,
) -> Decoder:
    hidden, heads = config.integer("hidden_size"), config.integer("num_attention_heads")
    kv_heads = config.integer("num_key_value_heads", heads)
    head_size = config.integer("head_dim", default_head_size or hidden // heads)
    settings.require_shared_heads(config, heads, kv_heads)
    settings.require_activation(config, "hidden_act", ["silu", "swish"])
    max_positions = config.integer("max_position_embeddings", default_positions)
    rope, bias = rope_reader(config, head_size, max_positions), config.flag("attention_bias", False)
    block = Block(
        Attention(heads, kv_heads, head_size, rope, qkv_bias=bias, output_bias=bias),
        Mlp(config.integer("intermediate_size"), bias=config.flag("mlp_bias", False)),
        Norm(config.number("rms_norm_eps", 1e-6)),
    )
    return Decoder(
        vocabulary=config.integer("vocab_size"),
        hidden=hidden,
        blocks=[block] * settings.layer_count(config),
        norm=block.norm,
        max_positions=max(max_positions, rope.stretched_positions),
        tied_head=config.flag("tie_word_embeddings", False),
    )


def with_window(model: Decoder, config: Config, first_windowed: int = 0) -> Decoder:
    """Applies the config's window to the layers that `layer_types` names, or from `first_windowed` on."""
    layers = set(range(first_windowed, len(model.blocks)))
    if "layer_types" in config:
        kinds = settings.layer_kinds(config, settings.SLIDING, 1)
        layers = {index for index, kind in enumerate(kinds) if kind == settings.SLIDING}
    return model.with_attention(layers, window=config.integer("sliding_window", None))
