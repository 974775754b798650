"""Gemma and Qwen3.5 as llama.cpp stores them. checks/test_gguf_converter.py runs its converter itself."""

import json
import re

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file

from longstride.errors import ModelError
from tests.checkpoints.gguf_families import ASSISTANT, assert_same_model, assert_same_tensors, write_source
from tests.checkpoints.gguf_files import SETTINGS, tokenizer_metadata, write_gguf
from tests.support.engine import load
from tests.support.families import SLIDING, VOCABULARY

OPTIONAL_SETTINGS = SETTINGS | {
    "attention.sliding_window": "sliding_window",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "final_logit_softcapping": "final_logit_softcapping",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "expert_count": "num_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
# What the gguf package's own table of names lacks.
RENAMED = {
    r"^(pre|post)_projection": r"nextn.\1_projection",
    r"^mtp\.layers\.0": "model.layers.4",
    r"^mtp\.fc": "blk.4.nextn.eh_proj",
    r"^mtp\.pre_fc_norm_(.)\w+": r"blk.4.nextn.\1norm",
    r"^mtp\.norm": "blk.4.nextn.shared_head_norm",
    r"^model\.layers\.(\d)\.router\.scale": r"blk.\1.ffn_gate_inp.scale",
    r"^model\.layers\.(\d)\.router\.per_expert_scale": r"blk.\1.ffn_down_exps.scale",
    r"dt_bias$": "dt_proj.bias",
    r"(layer_scalar|_proj)$": r"\1.weight",
}


def dealt(values, axis=0, skip=0):
    """From value heads 00 01 10 11, by key head, to 00 10 01 11."""
    before, heads = np.split(values, [skip], axis)
    heads = np.split(heads, 4, axis)
    return np.concatenate([before, *(heads[n] for n in (0, 2, 1, 3))], axis)


def stored(name, values, architecture):
    if "linear_attn" in name:
        if "norm" in name:
            return values
        values = -np.exp(values) if "A_log" in name else values.squeeze()
        return dealt(values, int("out_proj" in name), 64 if "qkv" in name or "conv1d" in name else 0)
    if "norm" in name and not architecture.startswith("gemma4"):
        return values + 1
    return values[0] if "shared_expert_gate" in name else values


def convert(folder, architecture, settings=None, leave_out="^$", scaled="^$", write=write_gguf):
    config = json.loads((folder / "config.json").read_text())
    config |= config.get("text_config", {})
    layers, slides = config["num_hidden_layers"], [kind == SLIDING for kind in config["layer_types"]]
    own = {key: config.get(name) for key, name in OPTIONAL_SETTINGS.items()}
    own["expert_used_count"] = config.get("top_k_experts") or config.get("num_experts_per_tok")
    tensors = {}
    if architecture.startswith("qwen"):
        own |= {"block_count": layers + 1, "nextn_predict_layers": 1, "full_attention_interval": 2}
        own |= {"ssm.inner_size": 160, "rope.dimension_count": 8}
    elif architecture == "gemma3":
        own |= {"attention.sliding_window_pattern": 2, "rope.freq_base": 1e6}
    else:
        global_heads = 1 if config["attention_k_eq_v"] else 2
        doubled = config["num_kv_shared_layers"] * config["use_double_wide_mlp"]
        own |= {
            "attention.sliding_window_pattern": slides,
            "attention.head_count_kv": [2 if layer_slides else global_heads for layer_slides in slides],
            "attention.key_length": 32,
            "attention.key_length_swa": 16,
            "feed_forward_length": [96] * (layers - doubled) + [192] * doubled,
            "embedding_length_out": config.get("backbone_hidden_size"),
            "rope.freq_base": 1e6,
        }
        tensors["rope_freqs.weight"] = np.float32([1] * 4 + [1e30] * 12)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.partition("-")[0].upper()], layers + 1)
    for name, values in load_file(folder / "model.safetensors").items():
        values = stored(name, values, architecture)
        for pattern, replacement in RENAMED.items():
            name = re.sub(pattern, replacement, name)
        name = names.get_name(name, (".weight", ".bias")) or name
        tensors[name] = np.ascontiguousarray(values)
    tensors = {name: values for name, values in tensors.items() if not re.search(leave_out, name)}
    for name in [name for name in tensors if re.search(scaled, name)]:
        factors = 2 ** np.arange(1, len(tensors[name]) + 1, dtype=np.float32)
        tensors |= {name: tensors[name] / factors[:, None, None], name.replace("weight", "scale"): factors}
    metadata = {f"{architecture}.{key}": value for key, value in (own | (settings or {})).items()}
    metadata |= {"general.architecture": architecture} | tokenizer_metadata(folder, VOCABULARY)
    return write(folder / "model.gguf", metadata, tensors)


@pytest.mark.parametrize(
    ("variant", "architecture"),
    {
        "gemma3": "gemma3",
        "gemma4, as E2B": "gemma4",
        "gemma4, experts": "gemma4",
        "qwen3.5": "qwen35",
        "qwen3.5, experts": "qwen35moe",
    }.items(),
)
def test_a_file_equals_its_source(tmp_path, variant, architecture):
    assert_same_model(convert(write_source(variant, tmp_path), architecture), tmp_path)


def write_as_ollama(path, metadata, tensors):
    architecture = metadata["general.architecture"]
    names = {
        r"ssm_dt\.bias": "ssm_dt",
        r"ffn_down_exps\.scale": "ffn_gate_inp.per_expert_scale",
        r"blk\.4\.nextn\.eh_proj": "mtp.fc",
        r"blk\.4\.nextn\.enorm": "mtp.pre_fc_norm_embedding",
        r"blk\.4\.nextn\.hnorm": "mtp.pre_fc_norm_hidden",
        r"blk\.4\.nextn\.shared_head_norm": "mtp.norm",
        r"blk\.4\.": "mtp.layers.0.",
    }
    renamed = {name: np.ones(4, np.float32) for name in ("v.blk.0.ln1.weight", "a.conv.bias", "mm.0.weight")}
    for name, values in tensors.items():
        values = values - 1 if re.search("nextn.*norm", name) else values
        for pattern, replacement in names.items():
            name = re.sub(pattern, replacement, name)
        renamed[name] = values
    settings = {
        "gemma3": {"rope.freq_base": None, "rope.global.freq_base": 1e6, "rope.local.freq_base": 1e4},
        "gemma4": {},
        "qwen35": {"block_count": 4, "nextn_predict_layers": None, "attention.head_count_kv": [0, 2, 0, 2]},
    }[architecture.removesuffix("moe")]
    return write_gguf(path, metadata | {f"{architecture}.{k}": v for k, v in settings.items()}, renamed)


@pytest.mark.parametrize(
    ("variant", "architecture"),
    {"gemma3": "gemma3", "gemma4, experts": "gemma4", "qwen3.5, experts": "qwen35moe"}.items(),
)
def test_a_file_in_ollamas_dialect_equals_its_source(tmp_path, variant, architecture):
    assert_same_model(convert(write_source(variant, tmp_path), architecture, write=write_as_ollama), tmp_path)


def test_each_expert_may_have_a_scale(tmp_path):
    path = convert(write_source("qwen3.5, experts", tmp_path), "qwen35moe", scaled="_exps")
    assert any(tensor.name.endswith("_exps.scale") for tensor in gguf.GGUFReader(path).tensors)
    assert_same_tensors(path, tmp_path)


def test_the_assistant_drafts(tmp_path):
    target, assistant = write_source("gemma4", tmp_path / "a"), write_source(ASSISTANT, tmp_path / "b")
    path = convert(assistant, "gemma4-assistant")
    assert_same_tensors(path, assistant)
    assert load(convert(target, "gemma4"), draft=path).head is not None


@pytest.mark.parametrize(
    ("variant", "settings", "leave_out", "message"),
    [
        ("qwen3.5", {}, r"blk\.[0-3]", "only an MTP head"),
        ("qwen3.5", {}, r"blk\.2\.ssm_a$", "no tensor 'blk.2.ssm_a'"),
        ("qwen3.5", {"ssm.group_count": 3}, "^$", "cannot be shared equally"),
        ("qwen3.5", {"ssm.inner_size": 2**30}, "^$", "has shape"),
        ("qwen3.5", {"attention.recurrent_layers": [True]}, "^$", "a value for each of 5 layers"),
        ("gemma4", {}, "rope_freqs", "'rope_freqs.weight' is missing"),
        ("gemma4", {"attention.sliding_window_pattern": 9}, "^$", "no global layer"),
    ],
)
def test_bad_file(tmp_path, variant, settings, leave_out, message):
    with pytest.raises(ModelError, match=message):
        load(convert(write_source(variant, tmp_path), variant.replace("3.5", "35"), settings, leave_out))
