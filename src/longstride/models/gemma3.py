"""Gemma 3's text model: Gemma 4's decoder with one head size, other norms, and none of its additions."""

import math
from dataclasses import replace

from longstride.checkpoints import Config
from longstride.errors import ModelError
from longstride.models import settings
from longstride.models.gemma import Attention, Gemma
from longstride.models.gemma4 import GLOBAL, SLIDING, read_decoder
from longstride.models.rope import scaled_rope


def read(outer: Config) -> Gemma:
    config = settings.text_config(outer)
    if "attn_logit_softcapping" in config:
        raise ModelError(f"{config.source}: 'attn_logit_softcapping' is not supported.")
    kv_heads, head_size = config.integer("num_key_value_heads", 4), config.integer("head_dim", 256)
    max_positions = config.integer("max_position_embeddings", 131072)

    def kind(name: str, rope: Config, theta: float, window: int | None) -> Attention:
        return Attention(
            name, kv_heads, head_size, scaled_rope(rope, theta, head_size, max_positions), window
        )

    ropes = config.section("rope_parameters")
    kinds = {
        GLOBAL: kind(
            GLOBAL,
            config.section("rope_scaling") or ropes.section(GLOBAL),
            ropes.section(GLOBAL).number(
                "rope_theta", config.number("rope_theta", 1e6, minimum=2), minimum=2
            ),
            None,
        ),
        SLIDING: kind(
            SLIDING,
            ropes.section(SLIDING),
            config.number("rope_local_base_freq", 1e4, minimum=2),
            config.integer("sliding_window", 4096),
        ),
    }
    names = settings.layer_kinds(config, SLIDING, config.integer("sliding_window_pattern", 6), 26)
    return replace(
        read_decoder(outer, [kinds[name] for name in names], max_positions, default_vocabulary=262208),
        attention_scale=1 / math.sqrt(settings.factor(config, "query_pre_attn_scalar") or 256),
        third_generation=True,
    )
