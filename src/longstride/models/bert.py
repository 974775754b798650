"""BERT, and RoBERTa and XLM-R, which differ from it only in how they number positions."""

from dataclasses import replace

from longstride.checkpoints import Config
from longstride.errors import ModelError
from longstride.graph import Activation
from longstride.models import settings
from longstride.models.encoder import Encoder

_ACTIVATIONS = {
    "gelu": Activation.gelu,
    "gelu_new": Activation.gelu_tanh,
    "gelu_pytorch_tanh": Activation.gelu_tanh,
}


def read(config: Config) -> Encoder:
    if (kind := config.text("position_embedding_type", "absolute")) != "absolute":
        raise ModelError(f"{config.source}: the positions {kind!r:.80} are not supported; only absolute are.")
    if config.flag("is_decoder", False):
        raise ModelError(f"{config.source}: 'is_decoder' is not supported.")
    settings.require_activation(config, "hidden_act", _ACTIVATIONS)
    hidden, heads = config.integer("hidden_size"), config.integer("num_attention_heads")
    settings.require_whole_heads(config, hidden, heads)
    return Encoder(
        vocabulary=config.integer("vocab_size"),
        hidden=hidden,
        layers=settings.layer_count(config),
        heads=heads,
        intermediate=config.integer("intermediate_size"),
        epsilon=config.number("layer_norm_eps", 1e-12),
        max_positions=config.integer("max_position_embeddings", 512),
        token_types=config.integer("type_vocab_size", 2, minimum=0),
        activation=_ACTIVATIONS[config.text("hidden_act", "gelu")],
    )


def read_roberta(config: Config) -> Encoder:
    return counting_from(read(config), config.integer("pad_token_id", 1, minimum=0))


def counting_from(model: Encoder, padding_token: int) -> Encoder:
    return replace(model, padding_token=padding_token, max_positions=model.max_positions - padding_token - 1)
