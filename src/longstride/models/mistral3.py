"""Mistral Small 3 and Ministral 3. The second is Mistral with YaRN, and queries that grow with position."""

from dataclasses import replace

from longstride.checkpoints import Config
from longstride.errors import ModelError
from longstride.models import mistral, settings
from longstride.models.decoder import Decoder

_YARN = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "original_max_position_embeddings": 16384}
_ROPE = _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}


def read(outer: Config) -> Decoder:
    """Reads the text model of a multimodal checkpoint."""
    config = settings.text_config(outer)
    readers = {"mistral": mistral.read, "ministral": mistral.read, "ministral3": read_ministral3}
    if (name := config.text("model_type", "mistral")) not in readers:
        raise ModelError(
            f"{config.source}: the text model '{name}' is not supported; {', '.join(readers)} are."
        )
    model = readers[name](config)
    return replace(model, tied_head=model.tied_head or outer.flag("tie_word_embeddings", True))


def read_ministral3(config: Config) -> Decoder:
    config = config.with_defaults(
        head_dim=128, max_position_embeddings=262144, rms_norm_eps=1e-5, rope_parameters=_ROPE
    )
    model, rope = mistral.read(config), settings.rope_section(config)
    if not (rate := rope.number("llama_4_scaling_beta", 0, minimum=0)):
        return model
    return model.with_attention(query_growth=(rate, rope.integer("original_max_position_embeddings")))
