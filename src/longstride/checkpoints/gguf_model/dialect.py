"""Turns what Ollama's converter wrote into what llama.cpp's would have.

Ollama keeps the vision and audio encoders in the model's file, names some tensors and settings otherwise, and
leaves out settings that its own engine assumed. A file from llama.cpp comes through unchanged.
"""

import re
from collections.abc import Callable
from functools import partial

import numpy as np

from longstride.checkpoints.config import Config
from longstride.checkpoints.gguf_model.container import Container
from longstride.checkpoints.gguf_model.header import ARCHITECTURE
from longstride.checkpoints.tensor import FloatTensor, Tensor

_ENCODERS = ("v.", "a.", "mm.", "model.vision_tower.")
_ENDINGS = {".ssm_dt": ".ssm_dt.bias", ".ffn_gate_inp.per_expert_scale": ".ffn_down_exps.scale"}
_HEAD_NAMES = {
    "mtp.fc.weight": "nextn.eh_proj.weight",
    "mtp.pre_fc_norm_embedding.weight": "nextn.enorm.weight",
    "mtp.pre_fc_norm_hidden.weight": "nextn.hnorm.weight",
    "mtp.norm.weight": "nextn.shared_head_norm.weight",
}
_HEAD_EXPERT = re.compile(r"mlp\.experts\.(\d+)\.(gate|up|down)_proj")
_GEMMA3_SIGNS = ("gemma3.rope.local.freq_base", "gemma3.rope.global.freq_base", "gemma3.mm.tokens_per_image")
_GEMMA3_DEPTHS = (26, 34, 48, 62)  # of the 1B, 4B, 12B and 27B
_PRE_TOKENIZERS = {"gptoss": "gpt-4o", "lfm2": "lfm2", "mistral3": "tekken"}  # which Ollama leaves unnamed
_PER_TOKEN = ("tokenizer.ggml.tokens", "tokenizer.ggml.scores", "tokenizer.ggml.token_type")


def from_ollama(container: Container) -> None:
    """Rewrites a model's metadata and tensor names in place."""
    metadata = container.metadata
    architecture = metadata.get(ARCHITECTURE)
    for name in list(container.tensors):
        if name.startswith(_ENCODERS):
            del container.tensors[name], container.shapes[name]
        elif ending := next(filter(name.endswith, _ENDINGS), None):
            _rename(container, name, name.removesuffix(ending) + _ENDINGS[ending])

    changes: dict[str, object] = {}
    if architecture == "gemma3":
        changes = _gemma3(container)
    elif architecture == "gemma4" and metadata.get("tokenizer.ggml.pre") == "gemma4":
        changes = {"tokenizer.ggml.model": "gemma4"}  # Ollama calls it llama, which merges by score
    elif architecture in ("qwen35", "qwen35moe"):
        changes = _qwen35_head(container, str(architecture))
    elif architecture == "llama" and metadata.get("tokenizer.ggml.pre") in (None, "default"):
        tokens = metadata.get("tokenizer.ggml.tokens")
        if isinstance(tokens, list) and tokens[128009:128010] == ["<|eot_id|>"]:  # Llama 3's vocabulary
            changes = {"tokenizer.ggml.pre": "llama-bpe"}
    elif str(architecture) in _PRE_TOKENIZERS and metadata.get("tokenizer.ggml.pre") in (None, "default"):
        changes = {"tokenizer.ggml.pre": _PRE_TOKENIZERS[str(architecture)]}
    if changes:
        container.metadata = Config({key: metadata.get(key) for key in metadata} | changes, metadata.source)


def _gemma3(container: Container) -> dict[str, object]:
    metadata = container.metadata
    settings, epsilon = metadata.under("gemma3."), "attention.layer_norm_rms_epsilon"
    if epsilon in settings and not any(key in metadata for key in _GEMMA3_SIGNS):
        return {}
    assumed: dict[str, object] = {
        epsilon: 1e-6,
        "rope.freq_base": settings.get("rope.global.freq_base") or 1e6,
        "rope.freq_base_swa": settings.get("rope.local.freq_base"),
    }
    if (depth := settings.get("block_count")) in _GEMMA3_DEPTHS[1:]:
        assumed["rope.scaling.factor"] = 8.0
    changes = {f"gemma3.{key}": value for key, value in assumed.items() if key not in settings}
    if depth in _GEMMA3_DEPTHS:
        changes["gemma3.final_logit_softcapping"] = None  # some files have Gemma 2's, and Gemma 3 has none
    # The vocabulary may go on past the embedding, with the token that stands for an image.
    rows, *_ = container.shapes.get("token_embd.weight", (None,))
    lists = {key: values for key in _PER_TOKEN if isinstance(values := metadata.get(key), list)}
    return changes | {key: values[:rows] for key, values in lists.items()}


def _qwen35_head(container: Container, architecture: str) -> dict[str, object]:
    """Makes an MTP head under `mtp.` the block after the model's last, with 1 added to every norm."""
    names = [name for name in container.tensors if name.startswith("mtp.")]
    if not names:
        return {}
    settings = container.metadata.under(f"{architecture}.")
    depth = settings.integer("block_count")
    for name in names:
        key = _HEAD_NAMES.get(name) or _HEAD_EXPERT.sub(r"ffn_\2.\1", name.removeprefix("mtp.layers.0."))
        if name in _HEAD_NAMES and "norm" in name:  # the layer's own norms have had it added
            container.tensors[name] = partial(_plus_one, container.tensors[name])
        if not key.startswith("mtp."):
            _rename(container, name, f"blk.{depth}.{key}")
    changes: dict[str, object] = {"block_count": depth + 1, "nextn_predict_layers": 1}
    if isinstance(heads := settings.get("attention.head_count_kv"), list):  # 0 for each recurrent layer
        changes["attention.head_count_kv"] = max(heads, default=0)
    return {f"{architecture}.{key}": value for key, value in changes.items()}


def _rename(container: Container, old: str, new: str) -> None:
    if new not in container.tensors:  # or the old one stays, for the model to report as unread
        container.tensors[new], container.shapes[new] = container.tensors.pop(old), container.shapes.pop(old)


def _plus_one(read: Callable[[], Tensor]) -> Tensor:
    norm = read()
    return FloatTensor.of(norm.name, norm.to_float32() + np.float32(1))
