"""Qwen3 with a mixture of experts in place of the feed-forward network, in all layers or in some."""

from longstride.checkpoints import Config
from longstride.graph import Routing
from longstride.models import llama, settings
from longstride.models.block import Moe
from longstride.models.decoder import Decoder


def read(config: Config) -> Decoder:
    model = llama.read(config.with_defaults(intermediate_size=6144), default_positions=32768)
    slides = config.flag("use_sliding_window", False)
    window = config.integer("sliding_window", None) if slides else None
    count = settings.expert_count(config, 128)
    chosen = settings.chosen_of(config, "num_experts_per_tok", count, 8)
    routing = Routing(chosen, normalize=config.flag("norm_topk_prob", False))
    moe = Moe(count, config.integer("moe_intermediate_size", 768), routing)
    step = config.integer("decoder_sparse_step", 1)
    sparse = set(range(step - 1, len(model.blocks), step)) - set(config.integers("mlp_only_layers"))
    return model.with_blocks(sparse, feed_forward=moe).with_attention(qk_norm=model.norm, window=window)
