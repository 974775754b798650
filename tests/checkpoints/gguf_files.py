"""Small GGUF files, written by the gguf package from the tiny models' folders."""

import json

import gguf
import numpy as np
from safetensors.numpy import load_file

from tests.support.models import random_model

F32 = gguf.GGMLQuantizationType.F32
SETTINGS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}


def write_gguf(path, metadata, tensors=None, kind=F32, **options):
    """A None in `metadata` leaves the key out. Matrices are stored as `kind`, or given as (bytes, kind)."""
    metadata = {key: value for key, value in metadata.items() if value is not None}
    writer = gguf.GGUFWriter(path, metadata.pop("general.architecture", "llama"), **options)
    for key, value in metadata.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, values in (tensors or {}).items():
        if isinstance(values, tuple):
            writer.add_tensor(name, values[0], raw_dtype=values[1])
        elif values is not None and values.dtype == np.float32 and values.ndim > 1:
            writer.add_tensor(name, gguf.quantize(values, kind), raw_dtype=kind)
        elif values is not None:
            writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def contents(folder):
    """The metadata and tensors of a Llama or Qwen folder, by llama.cpp's conventions."""
    config = json.loads((folder / "config.json").read_text())
    architecture, size = config["model_type"], config["head_dim"]
    metadata = {f"{architecture}.{key}": config[name] for key, name in SETTINGS.items()}
    metadata |= {"general.architecture": architecture} | tokenizer_metadata(folder, config["vocab_size"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], config["num_hidden_layers"])
    tensors = {}
    for name, values in sorted(load_file(folder / "model.safetensors").items()):
        if architecture == "llama" and ("q_proj" in name or "k_proj" in name):
            halves = [
                head + half + i
                for head in range(0, len(values), size)
                for i in range(size // 2)
                for half in (0, size // 2)
            ]
            values = values[halves]
        tensors[names.get_name(name, (".weight", ".bias"))] = values
    return metadata, tensors


def tokenizer_metadata(folder, size):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    entries = {token: (text, gguf.TokenType.NORMAL) for text, token in tokenizer["model"]["vocab"].items()}
    for added in tokenizer["added_tokens"]:
        kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        entries[added["id"]] = (added["content"], kind)
    texts, kinds = zip(
        *(entries.get(n, (f"[PAD{n}]", gguf.TokenType.UNUSED)) for n in range(size)), strict=True
    )
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.ggml.tokens": list(texts),
        "tokenizer.ggml.token_type": [int(kind) for kind in kinds],
        # The writer refuses an empty array. No token comes of this merge.
        "tokenizer.ggml.merges": tokenizer["model"]["merges"] or ["a b"],
        "tokenizer.ggml.eos_token_id": texts.index(settings["eos_token"]),
        "tokenizer.chat_template": settings["chat_template"],
    }


def convert(folder, name="model.gguf", *, metadata=None, tensors=None, **options):
    """Writes a folder's model into a new folder beside it, with these changes, and returns the path."""
    its_metadata, its_tensors = contents(folder)
    path = folder.with_name(folder.name + "-gguf") / name
    path.parent.mkdir(parents=True, exist_ok=True)
    return write_gguf(path, its_metadata | (metadata or {}), its_tensors | (tensors or {}), **options)


def random_gguf(folder, name="model.gguf", **changes):
    return convert(random_model(folder / "source"), name, **changes)
