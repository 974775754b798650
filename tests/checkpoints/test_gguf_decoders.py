"""The families that vary Llama, as llama.cpp stores them. Its own converter is run in checks/."""

import json
import random
import re

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from safetensors.numpy import load_file

from longstride.checkpoints import open_checkpoint
from longstride.errors import ModelError
from tests.checkpoints.gguf_files import tokenizer_metadata, write_gguf
from tests.support.decoders import make, save_as_mxfp4
from tests.support.engine import all_logits, load
from tests.support.families import save
from tests.support.models import VOCABULARY

TOKENS = random.Random(0).choices(range(256), k=60)
SHARED = {
    "block_count": 2,
    "context_length": 512,
    "embedding_length": 64,
    "feed_forward_length": 96,
    "attention.head_count": 4,
    "attention.head_count_kv": 2,
}
EXPERTS = {"expert_count": 5, "expert_used_count": 3}
YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 16.0, "rope.scaling.original_context_length": 32}
LFM2 = {"block_count": 3, "attention.head_count_kv": [0, 2, 0], "shortconv.l_cache": 3}
# By `model_type`: the architecture, and the settings that the converter adds to those above.
FILES = {
    "qwen3_moe": ("qwen3moe", EXPERTS | {"attention.key_length": 24}),
    "gpt_oss": ("gpt-oss", EXPERTS | YARN | {"attention.sliding_window": 8}),
    "ministral3": (
        "mistral3",
        YARN
        | {"attention.key_length": 24, "attention.temperature_scale": 0.25}
        | {"rope.scaling.yarn_log_multiplier": 1.0},
    ),
    "phi3": (
        "phi3",
        {
            "rope.dimension_count": 12,
            "rope.scaling.original_context_length": 32,
            "attention.sliding_window": 50,
        },
    ),
    "lfm2": ("lfm2", LFM2),
    "lfm2_moe": ("lfm2moe", LFM2 | EXPERTS | {"leading_dense_block_count": 1, "expert_gating_func": 2}),
    "granite": (
        "granite",
        {"embedding_scale": 12.0, "attention.scale": 0.125, "residual_scale": 0.75, "logit_scale": 0.5},
    ),
    "smollm3": ("smollm3", {"attention.rope_pattern": [True, False]}),
}
ROLES = {"w1": "gate", "w3": "up", "w2": "down", "gate_proj": "gate", "up_proj": "up", "down_proj": "down"}
OLLAMAS_NAMES = {
    "attn_output": "attn_out",
    "attn_sinks.weight": "attn_sinks",
    "post_attention_norm": "ffn_norm",
}


def gpt_oss_experts(name, values, tensors):
    """Yields the role, suffix and values of each GGUF tensor that comes of one of gpt-oss's."""
    if name.endswith("_scales"):
        return
    suffix = "bias" if name.endswith("_bias") else "weight"
    if name.endswith("_blocks"):  # a GGUF block is its exponent, and then code i with code i + 16
        codes = np.stack([values & 15, values >> 4], axis=-1).reshape(*values.shape[:-1], 32)
        exponents = tensors[name.replace("_blocks", "_scales")][..., None]
        values = np.concatenate([exponents, codes[..., :16] | codes[..., 16:] << 4], axis=-1)
        values = values.reshape(*values.shape[:2], -1)
    parts = {"gate": values[:, ::2], "up": values[:, 1::2]} if "gate_up" in name else {"down": values}
    for role, part in parts.items():
        part = np.ascontiguousarray(part)
        yield role, suffix, (part, Type.MXFP4) if suffix == "weight" else part


def contents(model_type, folder):
    architecture, settings = FILES[model_type]
    oracle = make(model_type)
    (save_as_mxfp4 if model_type == "gpt_oss" else save)(oracle, folder)
    config = json.loads((folder / "config.json").read_text())
    rope, source, tensors = config["rope_parameters"], load_file(folder / "model.safetensors"), {}
    number = next(number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, 3)
    for name, values in sorted(source.items()):
        if match := re.search(r"(\d)\.\w+\.experts\.\d\.(\w+)", name):
            stored = f"blk.{match[1]}.ffn_{ROLES[match[2]]}_exps.weight"
            tensors[stored] = np.stack([*tensors.get(stored, []), values])
        elif match := re.search(r"(\d)\.mlp\.experts", name):
            for role, suffix, part in gpt_oss_experts(name, values, source):
                tensors[f"blk.{match[1]}.ffn_{role}_exps.{suffix}"] = part
        else:
            if architecture in ("mistral3", "granite", "smollm3") and re.search("[qk]_proj", name):
                half = settings.get("attention.key_length", 16) // 2
                values = values.reshape(-1, 2, half, 64).swapaxes(1, 2).reshape(values.shape)
            name += ".weight" if name.endswith("sinks") else ".bias" if name.endswith("expert_bias") else ""
            tensors[names.get_name(name, (".weight", ".bias"))] = values.squeeze()
    for length in ("long", "short") if architecture == "phi3" else ():
        tensors[f"rope_factors_{length}.weight"] = np.float32(rope[f"{length}_factor"])
    epsilon = config.get("norm_eps") or config["rms_norm_eps"]
    own = {"attention.layer_norm_rms_epsilon": epsilon, "rope.freq_base": float(rope["rope_theta"])}
    return architecture, SHARED | settings | own, tensors


def write(folder, architecture, settings, tensors, **metadata):
    own = {f"{architecture}.{key}": value for key, value in settings.items()}
    own |= {"general.architecture": architecture} | tokenizer_metadata(folder, VOCABULARY)
    return write_gguf(folder / "model.gguf", own | metadata, tensors)


def assert_same_logits(path, folder):
    ours, source = load(path), load(folder)
    assert np.array_equal(all_logits(ours, TOKENS), all_logits(source, TOKENS))
    assert ours.program.weight_bytes == source.program.weight_bytes


@pytest.mark.parametrize("model_type", FILES)
def test_a_file_equals_its_source(tmp_path, model_type):
    assert_same_logits(write(tmp_path, *contents(model_type, tmp_path)), tmp_path)


def test_ollamas_gpt_oss_equals_its_source(tmp_path):
    _, settings, tensors = contents("gpt_oss", tmp_path)
    for ours, theirs in OLLAMAS_NAMES.items():
        tensors = {name.replace(ours, theirs): values for name, values in tensors.items()}
    unnamed = {"tokenizer.ggml.pre": "default"}
    path = write(tmp_path, "gptoss", settings | {"rope.scaling.type": None}, tensors, **unnamed)
    assert_same_logits(path, tmp_path)
    assert open_checkpoint(path).vocabulary.metadata.get("tokenizer.ggml.pre") == "gpt-4o"


def test_ollamas_mistral3_equals_its_source(tmp_path):
    architecture, settings, tensors = contents("ministral3", tmp_path)
    settings["rope.scaling_beta"] = settings.pop("attention.temperature_scale")
    settings["rope.scaling.mscale_all_dim"] = settings.pop("rope.scaling.yarn_log_multiplier")
    tensors["v.blk.0.attn_norm.weight"] = np.ones(4, np.float32)
    assert_same_logits(write(tmp_path, architecture, settings, tensors), tmp_path)


def as_q8_0(blocks, kind):
    """Returns the same weights, with the same scales, in 8-bit codes."""
    scales = blocks.reshape(-1, gguf.GGML_QUANT_SIZES[kind][1])[:, :2].copy()
    codes = (gguf.dequantize(blocks, kind).reshape(-1, 32) / scales.view("f2")).round().astype("i1")
    return np.hstack([scales, codes.view("u1")]).reshape(*blocks.shape[:-1], -1), Type.Q8_0


def test_experts_whose_gate_and_up_differ_in_type_give_the_answer_of_their_values(tmp_path):
    architecture, settings, tensors = contents("qwen3_moe", tmp_path)
    kinds, mixed = {"gate": Type.Q4_0, "up": Type.Q5_0}, {}
    for name, values in tensors.items():
        if match := re.search("ffn_(gate|up)_exps", name):
            mixed[name] = gguf.quantize(values, kinds[match[1]]), kinds[match[1]]
    widened = {name: as_q8_0(*stored) for name, stored in mixed.items()}
    model, wide = (load(write(tmp_path, architecture, settings, tensors | own)) for own in (mixed, widened))
    assert np.array_equal(all_logits(model, TOKENS), all_logits(wide, TOKENS))
    assert wide.program.weight_bytes - model.program.weight_bytes == 2 * 5 * 32 * 64 * (4 + 3) // 8


@pytest.mark.parametrize(
    ("model_type", "changes", "message"),
    [
        ("lfm2_moe", {"expert_gating_func": 1}, "expert_gating_func' is supported only"),
        ("lfm2", {"attention.sliding_window": 4}, "sliding_window' is not supported"),
        ("qwen3_moe", {"expert_group_count": 2}, "expert_group_count' is not supported"),
        ("phi3", {"rope.dimension_count": 16}, "'rope_factors_long.weight' does not fit"),
    ],
)
def test_bad_file(tmp_path, model_type, changes, message):
    architecture, settings, tensors = contents(model_type, tmp_path)
    with pytest.raises(ModelError, match=message):
        load(write(tmp_path, architecture, settings | changes, tensors))
