"""LFM2, dense or with experts: gated short convolutions in most layers, and attention in the rest."""

from dataclasses import dataclass, replace

from longstride.checkpoints import Config
from longstride.errors import ModelError
from longstride.graph import Gate, Graph, Routing, Value
from longstride.models import llama, settings
from longstride.models.block import Mlp, Moe, project
from longstride.models.decoder import Decoder

_CONV = "conv"
_MODULE, _PARTS = "feed_forward", ("w1", "w3", "w2")


@dataclass(frozen=True)
class ShortConvolution:
    """A causal convolution of each channel over the last few tokens, with a gate before it and one after."""

    taps: int

    def __call__(self, g: Graph, x: Value, layer: str, narrow: bool) -> Value:
        name = f"{layer}conv"
        before, after, x = project(g, x, name, dict.fromkeys("BCx", x.width), joined="in_proj")
        mixed = g.convolve(g.gated(before, x, Gate.identity), f"{name}.conv", self.taps, then_silu=False)
        mixed = g.gated(g.wanted_rows(after) if narrow else after, mixed, Gate.identity)
        return g.linear(mixed, name, out_proj=x.width)[0]


def read(config: Config) -> Decoder:
    width = config.integer("block_ff_dim", config.integer("intermediate_size", 12288))
    if config.flag("block_auto_adjust_ff_dim", True):
        width = 2 * width // 3
        # A null leaves the width unrounded, and a missing key does not.
        if not config.is_null("block_ffn_dim_multiplier"):
            multiple = config.integer("block_multiple_of", 256)
            width = int(width * (settings.factor(config, "block_ffn_dim_multiplier") or 1))
            width = -(-width // multiple) * multiple
    return _read(config, width)


def read_moe(config: Config) -> Decoder:
    model, count = _read(config, config.integer("intermediate_size", 7168)), settings.expert_count(config, 32)
    routing = Routing(
        settings.chosen_of(config, "num_experts_per_tok", count, 4),
        gains=[settings.factor(config, "routed_scaling_factor") or 1.0] * count,
        normalize=config.flag("norm_topk_prob", True),
        sigmoid=True,
    )
    bias = "expert_bias" if config.flag("use_expert_bias", True) else None
    moe = Moe(count, config.integer("moe_intermediate_size", 1792), routing, _MODULE, _PARTS, bias)
    sparse = range(config.integer("num_dense_layers", 2, minimum=0), len(model.blocks))
    return model.with_blocks(sparse, feed_forward=moe)


def _read(config: Config, width: int) -> Decoder:
    taps, layers = config.integer("conv_L_cache", 3, minimum=2), range(settings.layer_count(config))
    if taps > 8 or config.flag("conv_bias", False):
        raise ModelError(f"{config.source}: 'conv_bias', and a 'conv_L_cache' over 8, are not supported.")
    attending = config.integers("full_attn_idxs") if "full_attn_idxs" in config else layers
    config = config.with_defaults(
        layer_types=[settings.GLOBAL if index in attending else _CONV for index in layers], rope_theta=1e6
    ).with_values(
        intermediate_size=width,
        rms_norm_eps=config.number("norm_eps", 1e-5),
        tie_word_embeddings=config.flag("tie_embedding", config.flag("tie_word_embeddings", True)),
    )
    kinds = settings.layer_kinds(config, _CONV, 1)
    settings.require_attention(config, kinds)
    model = llama.read(config, default_positions=128_000)
    model = model.with_attention(qk_norm=model.norm, norm_name="layernorm", output_name="out_proj")
    mlp = Mlp(width, name=_MODULE, parts=_PARTS)
    model = model.with_blocks(feed_forward=mlp, pre_norms=("operator_norm", "ffn_norm"))
    convolving = [index for index in layers if kinds[index] == _CONV]
    model = model.with_blocks(convolving, attention=ShortConvolution(taps))
    return replace(model, final_norm="model.embedding_norm")
