"""The text model of SmolVLM and Idefics3, which is a Llama."""

from dataclasses import replace

from longstride.checkpoints import Config
from longstride.errors import ModelError
from longstride.models import llama, settings
from longstride.models.decoder import Decoder


def read(outer: Config) -> Decoder:
    config = settings.text_config(outer)
    if (kind := config.text("model_type", "llama")) != "llama":
        raise ModelError(f"{config.source}: its text model is '{kind}', and only llama is supported there.")
    model = llama.read(config)
    return replace(model, tied_head=outer.flag("tie_word_embeddings", model.tied_head))
