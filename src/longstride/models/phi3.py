"""Phi-3 and Phi-4: Llama with its projections stored together, partial RoPE and LongRoPE."""

import math

from longstride._native import log
from longstride.checkpoints import Config
from longstride.errors import ModelError
from longstride.models import llama, settings
from longstride.models.block import Mlp
from longstride.models.decoder import Decoder
from longstride.models.rope import Rope, divided, read_rope


def read(config: Config) -> Decoder:
    config = config.with_defaults(rms_norm_eps=1e-5)
    model = llama.read(config, default_positions=4096, rope_reader=_read_rope)
    model = model.with_blocks(feed_forward=Mlp(config.integer("intermediate_size"), joined="gate_up_proj"))
    return model.with_attention(joined=True, window=config.integer("sliding_window", None))


def _read_rope(config: Config, head_size: int, max_positions: int) -> Rope:
    """Reads LongRoPE, which has one set of divisors for short sequences and another for long.

    transformers changes set when a sequence passes the original length. A token's logits would then depend
    on how the prompt was cut into passes, so a model that can pass that length uses the long set throughout.
    """
    scaling = settings.rope_section(config)
    kind = scaling.text("rope_type", scaling.text("type", "default"))
    if kind == "default":
        return read_rope(config, head_size, max_positions, rotated_share=1)
    if kind not in ("longrope", "su", "yarn"):  # early configs give it the other two names
        raise ModelError(f"{config.source}: rope scaling '{kind}' is not supported for phi3; longrope is.")
    key = "original_max_position_embeddings"
    trained = config.integer(key, scaling.integer(key, 4096, minimum=2), minimum=2)
    plain = {name: scaling.get(name) for name in ("rope_theta", "partial_rotary_factor")} | {
        "type": "default"
    }
    rope = read_rope(config.with_values(rope_scaling=plain), head_size, max_positions, rotated_share=1)
    divisors = "long_factor" if max_positions > trained else "short_factor"
    if divisors not in scaling:
        raise ModelError(f"{config.source}: LongRoPE's '{divisors}' is missing.")
    stretch = max(1, scaling.number("factor", max_positions / trained))
    magnitude = scaling.number("attention_factor", math.sqrt(1 + log(stretch) / log(trained)))
    return Rope(divided(rope.frequencies, scaling, divisors), magnitude)
