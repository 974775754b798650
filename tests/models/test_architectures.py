"""Each architecture against transformers in float32, on tiny models that transformers itself wrote."""

import json
import random

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.engine import all_logits, load
from tests.support.tokens import write_tokenizer

BASE = {
    "vocab_size": 270,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 0.05,  # large, so that leaving it out would show
    "tie_word_embeddings": False,
}
SLIDING = {"use_sliding_window": True, "sliding_window": 11}
MODELS = {
    "llama": ("llama", {}),
    "llama, tied": ("llama", {"tie_word_embeddings": True}),
    "llama, attention biases": ("llama", {"attention_bias": True}),
    "llama, mlp biases": ("llama", {"mlp_bias": True}),
    "llama, no grouping": ("llama", {"num_key_value_heads": 4}),
    "llama, one shared head": ("llama", {"num_key_value_heads": 1, "head_dim": 72}),
    "llama, one layer": ("llama", {"num_hidden_layers": 1}),
    "llama, odd sizes": (
        "llama",
        {"hidden_size": 40, "intermediate_size": 51, "num_attention_heads": 5, "num_key_value_heads": 1},
    ),
    "mistral": ("mistral", {"sliding_window": None}),
    "mistral, window 8": ("mistral", {"sliding_window": 8}),
    "mistral, window 40": ("mistral", {"sliding_window": 40, "head_dim": 32}),
    "ministral, one layer slides": (
        "ministral",
        {
            "sliding_window": 8,
            "head_dim": 16,
            "layer_types": ["full_attention", "sliding_attention", "full_attention"],
        },
    ),
    "qwen2": ("qwen2", {"tie_word_embeddings": True, "sliding_window": 8}),
    "qwen2, late layers slide": ("qwen2", SLIDING | {"max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 128}),
    "qwen3, biases": ("qwen3", {"head_dim": 6, "attention_bias": True}),
    "qwen3, outer layers slide": (
        "qwen3",
        SLIDING
        | {"head_dim": 24, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]},
    ),
}
TRAINED = {"original_max_position_embeddings": 128}
YARN = {"rope_type": "yarn", "factor": 8.0} | TRAINED
ROPES = {
    "default": {"rope_type": "default"},
    "linear": {"rope_type": "linear", "factor": 4.0},
    "dynamic": {"rope_type": "dynamic", "factor": 4.0},
    "llama3": {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    | TRAINED,
    "yarn": YARN,
    "yarn, own ramp": YARN | {"beta_fast": 8.0, "beta_slow": 2.0, "truncate": False},
    "yarn, own magnitude": YARN | {"attention_factor": 0.8},
    "yarn, mscale": YARN | {"mscale": 1.0, "mscale_all_dim": 0.5},
}
# Of the logits' spread. With bf16 the weights are exact, which leaves the rounding of keys and values.
TOLERANCES = {"bf16": 0.005, "q8": 0.12, "q4": 0.65}


def make_oracle(model_type, **settings):
    """Every parameter is random, exact in all three file types, and large enough that attention is sharp."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **BASE | settings)
    oracle = (
        AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval().requires_grad_(False)
    )
    for name, parameter in oracle.named_parameters():
        if "norm" in name:
            parameter.uniform_(0.5, 1.5)
        else:
            parameter.normal_(0, 0.5 if name.endswith("bias") else 1.3 / parameter.shape[1] ** 0.5)
        parameter.copy_(parameter.half().bfloat16())
    return oracle


def save(oracle, folder, **options):
    oracle.save_pretrained(folder, **options)
    write_tokenizer(folder)
    return folder


def edit_config(folder, edit):
    config = json.loads((folder / "config.json").read_text())
    edit(config)
    (folder / "config.json").write_text(json.dumps(config))


def random_tokens(count):
    return random.Random(0).choices(range(BASE["vocab_size"]), k=count)


def error(oracle, folder, weights="bf16", length=100):
    """RMS error as a share of the logits' spread: the worst position's, or if quantised the mean."""
    tokens = random_tokens(length)
    expected = oracle(torch.tensor([tokens])).logits[0].numpy()
    errors = np.sqrt(((all_logits(load(folder, weights=weights), tokens) - expected) ** 2).mean(axis=1))
    return (errors.max() if weights == "bf16" else errors.mean()) / expected.std()


@pytest.mark.parametrize("name", MODELS)
def test_logits_agree_in_every_weight_format(tmp_path, name):
    model_type, settings = MODELS[name]
    oracle = make_oracle(model_type, **settings)
    save(oracle, tmp_path)
    for weights, tolerance in TOLERANCES.items():
        assert error(oracle, tmp_path, weights) < tolerance, weights


@pytest.mark.parametrize("name", ROPES)
def test_rope_scaling_agrees_at_late_positions_in_each_spelling(tmp_path, name):
    oracle = make_oracle("llama", head_dim=32, rope_parameters=ROPES[name] | {"rope_theta": 5000.0})
    save(oracle, tmp_path)
    assert error(oracle, tmp_path, length=700) < TOLERANCES["bf16"]
    expected = all_logits(load(tmp_path), random_tokens(100))

    def to_rope_scaling(config):
        scaling = config.pop("rope_parameters")
        config["rope_theta"] = scaling.pop("rope_theta")
        config["rope_scaling"] = None if name == "default" else scaling

    def to_type(config):
        if config["rope_scaling"]:
            config["rope_scaling"]["type"] = config["rope_scaling"].pop("rope_type")

    for respell in (to_rope_scaling, to_type):
        edit_config(tmp_path, respell)
        assert np.array_equal(all_logits(load(tmp_path), random_tokens(100)), expected)


def test_an_older_qwen_config_without_layer_types_slides_the_same_layers(tmp_path):
    oracle = make_oracle("qwen2", **SLIDING, max_window_layers=2)
    edit_config(save(oracle, tmp_path), lambda config: config.pop("layer_types"))
    assert error(oracle, tmp_path) < TOLERANCES["bf16"]


@pytest.mark.parametrize("change", [{"sliding_window": 41}, {"rms_norm_eps": 0.045}])
def test_the_tolerance_catches_a_slightly_different_model(tmp_path, change):
    oracle = make_oracle("mistral", sliding_window=40)
    edit_config(save(oracle, tmp_path), lambda config: config.update(change))
    assert error(oracle, tmp_path) > 2 * TOLERANCES["bf16"]


@pytest.mark.parametrize("weights", TOLERANCES)
def test_file_type_and_sharding_make_no_difference(tmp_path, weights):
    oracle, results = make_oracle("qwen2"), set()
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        for shard_size in ("1GB", "40KB"):
            folder = save(oracle.to(dtype), tmp_path / f"{dtype}-{shard_size}", max_shard_size=shard_size)
            assert (folder / "model.safetensors.index.json").exists() == (shard_size == "40KB")
            results.add(all_logits(load(folder, weights=weights), random_tokens(40)).tobytes())
    assert len(results) == 1


@pytest.mark.parametrize("differs", [False, True])
def test_a_stored_head_is_shared_only_if_it_equals_the_embedding(tmp_path, differs):
    oracle = make_oracle("llama")
    if not differs:
        oracle.lm_head.weight.copy_(oracle.model.embed_tokens.weight)
    edit_config(save(oracle, tmp_path), lambda config: config.update(tie_word_embeddings=True))
    assert error(oracle, tmp_path) < TOLERANCES["bf16"]
    program = load(tmp_path).program
    assert (program.weight_bytes > program.streamed_bytes) == differs
