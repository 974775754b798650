"""Finds a checkpoint's architecture and its head, and records their passes."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from longstride.checkpoints import Config
from longstride.errors import ModelError
from longstride.graph import Graph, Weights
from longstride.models import (
    bert,
    gemma3,
    gemma4,
    gpt_oss,
    granite,
    lfm2,
    llama,
    mistral,
    mistral3,
    mpnet,
    nomic_bert,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_moe,
    smollm3,
    smolvlm,
    trained_head,
)
from longstride.models.decoder import Decoder
from longstride.models.encoder import Encoder
from longstride.models.head import Head
from longstride.models.qwen3_5_mtp import MtpHead
from longstride.models.settings import text_config

# A text-only checkpoint of a multimodal family has `_text` after the name.
_READERS: dict[str, Callable[[Config], Decoder]] = {
    "llama": llama.read,
    "mistral": mistral.read,
    "ministral": mistral.read,
    "mistral3": mistral3.read,
    "ministral3": mistral3.read_ministral3,
    "qwen2": qwen2.read,
    "qwen3": qwen3.read,
    "qwen3_moe": qwen3_moe.read,
    "qwen3_5": qwen3_5.read,
    "qwen3_5_moe": qwen3_5.read,
    "gemma3": gemma3.read,
    "gemma4": gemma4.read,
    "gemma4_unified": gemma4.read,
    "idefics3": smolvlm.read,
    "smolvlm": smolvlm.read,
    "gpt_oss": gpt_oss.read,
    "granite": granite.read,
    "granitemoehybrid": granite.read_hybrid,
    "lfm2": lfm2.read,
    "lfm2_moe": lfm2.read_moe,
    "phi3": phi3.read,
    "smollm3": smollm3.read,
}
_ENCODERS: dict[str, Callable[[Config], Encoder]] = {
    "bert": bert.read,
    "roberta": bert.read_roberta,
    "xlm-roberta": bert.read_roberta,
    "mpnet": mpnet.read,
    "nomic_bert": nomic_bert.read,
}
# The embedders of other families bring code of their own, which changes what their configs say.
_ENCODING_DECODERS = ("qwen3", "gemma3")


def is_encoder(config: Config) -> bool:
    """Whether the model's attention goes both ways, so that it cannot generate text."""
    text = text_config(config)
    two_way = text.get("use_bidirectional_attention") in (True, "all") or text.get("is_causal") is False
    return two_way or config.text("model_type") in _ENCODERS


def read_encoder(config: Config) -> Encoder | Decoder:
    """Reads the transformer of an embedder or a reranker."""
    name = config.text("model_type")
    if name in _ENCODERS:
        return _ENCODERS[name](config)
    if (family := name.removesuffix("_text")) not in _ENCODING_DECODERS:
        raise ModelError(
            f"The architecture '{name}' is not supported as an embedding model or a reranker. "
            f"Longstride runs {', '.join([*_ENCODERS, *_ENCODING_DECODERS])}."
        )
    return replace(_READERS[family](config), two_way=is_encoder(config))


def require_supported(config: Config) -> None:
    """Refuses a model that can be run neither to generate nor to encode."""
    (read_encoder if is_encoder(config) else read_architecture)(config)


def is_assistant(config: Config) -> bool:
    return config.text("model_type") in ("gemma4_assistant", "gemma4_unified_assistant")


def is_trained_head(config: Config) -> bool:
    return config.text("model_type") == trained_head.MODEL_TYPE


def read_architecture(config: Config) -> Decoder:
    name = config.text("model_type")
    if is_assistant(config):
        raise ModelError(
            "This is an assistant, which drafts for a Gemma 4 model and cannot run alone. "
            "Name it with --draft, or draft=."
        )
    if is_trained_head(config):
        raise ModelError(
            f"This is a head, which drafts for {config.section('target').text('name')} and cannot run alone. "
            "Name it with --draft, or draft=."
        )
    if is_encoder(config):
        raise ModelError(
            f"{config.source}: this is an embedding model or a reranker, and cannot generate text."
        )
    if (read := _READERS.get(name.removesuffix("_text"))) is None:
        raise ModelError(
            f"The architecture '{name}' is not supported. Longstride runs {', '.join(_READERS)}, "
            f"and for embeddings {', '.join(_ENCODERS)}."
        )
    return read(config)


def built_in_head(architecture: Decoder, weights: Weights) -> Head | None:
    if isinstance(architecture, qwen3_5.Qwen35) and "mtp.fc.weight" in weights:
        return MtpHead(architecture)
    return None


def record(
    architecture: Decoder, graph: Graph, head: Head | None = None, outputs: Sequence[str] = ()
) -> None:
    """Records the pass from tokens to the output "logits" of the wanted rows, with what `head` needs of it.

    `outputs` names hidden states to give too, for every row: "model.layers.N" or "model.norm".
    """
    graph.weights.ignore("mtp.")
    every_row = bool(outputs) or (head is not None and head.reads_every_row)
    states = architecture.states(graph, architecture.embed(graph), every_row=every_row)
    graph.outputs |= {name: graph.hidden_states[name] for name in outputs}
    if head is not None:
        head.follow(graph, states)
    graph.outputs["logits"] = architecture.logits(graph, graph.wanted_rows(states))
    graph.weights.require_all_read()
