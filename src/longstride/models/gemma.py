"""What Gemma 3 and Gemma 4 share: norms on both sides of each part, GELU, and scaled embeddings."""

import math

from longstride.checkpoints import Config
from longstride.graph import Gate
from longstride.models import settings
from longstride.models.block import Attention, Block, Mlp, Norm
from longstride.models.decoder import Decoder

_PRE_NORMS = "input_layernorm", "pre_feedforward_layernorm"
_POST_NORMS = "post_attention_layernorm", "post_feedforward_layernorm"


def read(outer: Config, layers: list[Attention], max_positions: int, vocabulary: int, plus: float) -> Decoder:
    """Builds a decoder on each layer's attention. `vocabulary` is a default, and `plus` is the norms'."""
    config = settings.text_config(outer)
    settings.require_activation(config, "hidden_activation", ["gelu_pytorch_tanh"])
    for attention in layers:
        settings.require_shared_heads(config, attention.heads, attention.kv_heads)
    hidden, bias = config.integer("hidden_size", 2304), config.flag("attention_bias", False)
    norm = Norm(config.number("rms_norm_eps", 1e-6), plus)
    return Decoder(
        vocabulary=config.integer("vocab_size", vocabulary),
        hidden=hidden,
        blocks=[Block(attention, read_mlp(config), norm, _PRE_NORMS, _POST_NORMS) for attention in layers],
        norm=norm,
        max_positions=max_positions,
        tied_head=outer.flag("tie_word_embeddings", config.flag("tie_word_embeddings", True)),
        embedding_scale=embedding_scale(outer, hidden),
        logit_cap=settings.factor(config, "final_logit_softcapping"),
    ).with_attention(qk_norm=norm, qkv_bias=bias, output_bias=bias)


def read_mlp(config: Config, widening: int = 1) -> Mlp:
    return Mlp(widening * config.integer("intermediate_size", 9216), Gate.gelu)


def embedding_scale(outer: Config, width: int) -> float:
    """Returns the root of an embedding's width, rounded to the type that the model was trained in."""
    configs = outer, settings.text_config(outer)
    dtypes = (each.text(key, None) for each in configs for key in ("dtype", "torch_dtype"))
    bits = {"bfloat16": 8, "float16": 11}.get(next(filter(None, dtypes), "bfloat16"), 24)
    fraction, exponent = math.frexp(math.sqrt(width))
    return math.ldexp(round(math.ldexp(fraction, bits)), exponent - bits)
