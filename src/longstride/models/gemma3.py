"""Gemma 3's text model: sliding and global layers of one shape, with norms that multiply by 1 + w."""

import math

from longstride.checkpoints import Config
from longstride.errors import ModelError
from longstride.models import gemma, settings
from longstride.models.block import Attention
from longstride.models.decoder import Decoder
from longstride.models.rope import scaled_rope
from longstride.models.settings import GLOBAL, SLIDING


def read(outer: Config) -> Decoder:
    config = settings.text_config(outer)
    if "attn_logit_softcapping" in config:
        raise ModelError(f"{config.source}: 'attn_logit_softcapping' is not supported.")
    heads, kv_heads = config.integer("num_attention_heads", 8), config.integer("num_key_value_heads", 4)
    size, max_positions = config.integer("head_dim", 256), config.integer("max_position_embeddings", 131072)
    scale = 1 / math.sqrt(settings.factor(config, "query_pre_attn_scalar") or 256)

    def attention(rope: Config, theta: float, window: int | None) -> Attention:
        return Attention(heads, kv_heads, size, scaled_rope(rope, theta, size, max_positions), window, scale)

    ropes = config.section("rope_parameters")
    theta = ropes.section(GLOBAL).number("rope_theta", config.number("rope_theta", 1e6, minimum=2), minimum=2)
    local_theta = config.number("rope_local_base_freq", 1e4, minimum=2)
    kinds = {
        GLOBAL: attention(config.section("rope_scaling") or ropes.section(GLOBAL), theta, None),
        SLIDING: attention(ropes.section(SLIDING), local_theta, config.integer("sliding_window", 4096)),
    }
    names = settings.layer_kinds(config, SLIDING, config.integer("sliding_window_pattern", 6), 26)
    model = gemma.read(outer, [kinds[name] for name in names], max_positions, vocabulary=262208, plus=1)
    return model.with_attention(whole_grids=True)
