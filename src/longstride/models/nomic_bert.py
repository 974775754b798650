"""nomic-bert: BERT with rotary positions, SwiGLU and no biases."""

from longstride.checkpoints import Config
from longstride.errors import ModelError
from longstride.models import settings
from longstride.models.encoder import Encoder, Names
from longstride.models.rope import scaled_rope

_NAMES = Names(
    embedding_norm="emb_ln",
    layer="encoder.layers.{}.",
    qkv=("attn.Wqkv",),
    attention_output="attn.out_proj",
    attention_norm="norm1",
    gate="mlp.fc12",
    up="mlp.fc11",
    down="mlp.fc2",
    output_norm="norm2",
)
# Nomic's own code has many variants, and its configs say so even where they are off.
_VARIANTS = ("moe_every_n_layers", "prenorm", "causal", "rotary_emb_interleaved", "rotary_emb_scale_base")


def read(config: Config) -> Encoder:
    """Reads a config in transformers' words, or in the older ones of Nomic's own code."""

    def size(key: str, older: str, default: int) -> int:
        return config.integer(key, config.integer(older, default))

    for key in _VARIANTS:
        if config.get(key):
            raise ModelError(f"{config.source}: '{key}' is not supported.")
    if config.number("rotary_emb_fraction", 1, minimum=0) != 1:
        raise ModelError(f"{config.source}: 'rotary_emb_fraction' is supported only at 1.")
    settings.require_activation(config, "activation_function", ["swiglu"])
    settings.require_activation(config, "hidden_act", ["silu"])
    hidden, heads = size("hidden_size", "n_embd", 768), size("num_attention_heads", "n_head", 12)
    settings.require_whole_heads(config, hidden, heads)
    # Past the trained length, Nomic's code rescales positions by the longest text in the batch.
    positions = size("max_trained_positions", "max_position_embeddings", 2048)
    theta = config.number("rotary_emb_base", 1000.0, minimum=2)
    return Encoder(
        vocabulary=config.integer("vocab_size", 30528),
        hidden=hidden,
        layers=settings.layer_count(config, config.integer("n_layer", 12)),
        heads=heads,
        intermediate=size("intermediate_size", "n_inner", 3072),
        epsilon=config.number("layer_norm_eps", config.number("layer_norm_epsilon", 1e-12)),
        max_positions=positions,
        token_types=config.integer("type_vocab_size", 2, minimum=0),
        names=_NAMES,
        bias=False,
        rope=scaled_rope(config.section("rope_parameters"), theta, hidden // heads, positions),
    )
