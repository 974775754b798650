"""Gemma 3, Gemma 4 and Qwen3.5 against transformers in float32, on tiny models that it wrote itself."""

import copy
import json
import random
from dataclasses import asdict

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from longstride.checkpoints import Config
from longstride.graph import Span
from longstride.loading.options import EngineOptions
from longstride.loading.preparing import record_model
from longstride.models import read_architecture
from tests.support.engine import all_logits, load
from tests.support.families import FULL, LINEAR, VARIANTS, VOCABULARY, make, randomise, save

TOKENS = random.Random(0).choices(range(VOCABULARY), k=80)
# Of the logits' spread. With bf16 the weights are exact, which leaves the rounding of keys and values.
# Quantised, these random models stray far more than trained ones, most of all where another expert wins.
TOLERANCES = {"bf16": 0.005, "q8": 0.18, "q4": 0.8}

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
MROPE = {"rope_theta": 1e7, "mrope_section": [2, 1, 1], "mrope_interleaved": True}
# Each is written to config.json as it stands here, over its variant's settings. None leaves a key out.
SPELLINGS = {
    "gemma3, as released": (
        "gemma3",
        {"layer_types": None, "sliding_window_pattern": 3, "rope_theta": 5e4, "rope_local_base_freq": 300.0}
        | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "gemma3, biases and a cap": ("gemma3", {"attention_bias": True, "final_logit_softcapping": 2.0}),
    "gemma4, as released": ("gemma4, as E2B", {}),
    "gemma4, global heads as released": ("gemma4, experts", {}),
    "gemma4, global heads that only K=V uses": ("gemma4", {"num_global_key_value_heads": 1}),
    "gemma4, usual layers": ("gemma4", {"layer_types": None, "num_hidden_layers": 8}),
    "gemma4, biases and its own head": (
        "gemma4, as E2B",
        {"attention_bias": True, "tie_word_embeddings": False},
    ),
    "gemma4, unified with shared layers": ("gemma4, unified", {"num_kv_shared_layers": 2}),
    "qwen3.5, as released": (
        "qwen3.5",
        {
            "layer_types": None,
            "full_attention_interval": 3,
            "rope_parameters": MROPE | {"rope_type": "default"},
        },
    ),
    "qwen3.5, yarn on half": ("qwen3.5", {"rope_parameters": MROPE | YARN | {"partial_rotary_factor": 0.5}}),
    "qwen3.5, other shapes": (
        "qwen3.5",
        {"linear_conv_kernel_dim": 2, "linear_num_key_heads": 4, "linear_value_head_dim": 7}
        | {"attention_bias": True, "layer_types": [FULL, LINEAR, LINEAR, LINEAR]},
    ),
}

_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "patch_size": 2}
MULTIMODAL = {
    "gemma3": {"vision_config": _TOWER | {"image_size": 8, "patch_size": 4}, "mm_tokens_per_image": 4},
    "gemma4, as E2B": {
        "vision_config": _TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 8},
        "audio_config": {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2},
    },
    "gemma4, unified": {
        "vision_config": {"patch_size": 2, "mm_embed_dim": 16, "mm_posemb_size": 4, "output_proj_dims": 16},
        "audio_config": {"audio_embed_dim": 16},
    },
    "qwen3.5": {"vision_config": _QWEN_VISION, "tie_word_embeddings": True},
    "qwen3.5, experts": {"vision_config": _QWEN_VISION},
}


def error(oracle, folder, weights="bf16"):
    """RMS error as a share of the logits' spread: the worst position's, or if quantised the mean."""
    expected = oracle(input_ids=torch.tensor([TOKENS])).logits[0].numpy()
    errors = np.sqrt(((all_logits(load(folder, weights=weights), TOKENS, 13) - expected) ** 2).mean(axis=1))
    return (errors.max() if weights == "bf16" else errors.mean()) / expected.std()


def read_by_transformers(settings):
    return AutoConfig.for_model(**copy.deepcopy(settings))


def make_multimodal(variant, **settings):
    model_type, text = VARIANTS[variant]
    outer = {"model_type": model_type.removesuffix("_text"), "text_config": text | settings}
    torch.manual_seed(0)
    config = read_by_transformers(outer | MULTIMODAL[variant])
    model = AutoModelForImageTextToText.from_config(config, attn_implementation="eager")
    randomise(model.lm_head)
    randomise(model.model.language_model)
    return model.eval().requires_grad_(False)


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_agree_in_every_weight_format(tmp_path, variant):
    oracle = make(variant)
    save(oracle, tmp_path)
    for weights, tolerance in TOLERANCES.items():
        assert error(oracle, tmp_path, weights) < tolerance, weights

    model = load(tmp_path)  # as in prefill, where layers skip the rows whose logits nobody wants
    expected = all_logits(model, TOKENS)[-2:]
    for start, end, wanted in ((0, 37, 0), (37, 80, 2)):
        model.program.run([Span(TOKENS[start:end], end, (), (5, 4, 3), wanted, window_pages=(5, 4, 3))])
    assert np.array_equal(model.program.logits.array()[:2], expected)


@pytest.mark.parametrize("name", SPELLINGS)
def test_logits_agree_however_the_config_is_spelt(tmp_path, name):
    variant, changes = SPELLINGS[name]
    model_type, usual = VARIANTS[variant]
    settings = {key: value for key, value in (usual | changes).items() if value is not None}
    settings |= {"model_type": model_type, "torch_dtype": "float32"}
    torch.manual_seed(0)
    oracle = AutoModelForCausalLM.from_config(read_by_transformers(settings), attn_implementation="eager")
    expected = all_logits(load(save(randomise(oracle), tmp_path)), TOKENS)
    (tmp_path / "config.json").write_text(json.dumps(settings))
    assert error(oracle, tmp_path) < TOLERANCES["bf16"]
    assert np.array_equal(all_logits(load(tmp_path), TOKENS), expected)


@pytest.mark.parametrize(
    "settings",
    [
        *({"model_type": name} for name in sorted({name for name, _ in VARIANTS.values()})),
        *(
            {"model_type": name, "text_config": {"hidden_size": 2560}}
            for name in ("gemma3", "gemma4_unified")
        ),
        {"model_type": "gemma4_text", "global_head_dim": 256},
        {"model_type": "gemma4_text", "per_layer_config": {}},
        {
            "model_type": "gemma3_text",
            "rope_parameters": {FULL: {"rope_type": "default", "rope_theta": 5e4}},
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
    ],
    ids=lambda settings: " ".join([settings["model_type"], *list(settings)[1:]]),
)
def test_what_a_config_leaves_out_is_what_transformers_assumes(settings):
    whole = json.loads(read_by_transformers(settings).to_json_string(use_diff=False))
    assert asdict(read_architecture(Config(settings, ""))) == asdict(read_architecture(Config(whole, "")))


@pytest.mark.parametrize("variant", MULTIMODAL)
def test_the_text_model_of_a_multimodal_checkpoint_agrees(tmp_path, variant):
    oracle = make_multimodal(variant)
    assert error(oracle, save(oracle, tmp_path)) < TOLERANCES["bf16"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_embeddings_factors_are_rounded_to_the_checkpoints_type(tmp_path, dtype):
    save(make_multimodal("gemma4, as E2B", hidden_size=72).to(dtype), tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["text_config"]["dtype"] = "float32"  # the outer config's counts
    (tmp_path / "config.json").write_text(json.dumps(config))
    oracle = AutoModelForImageTextToText.from_pretrained(tmp_path, attn_implementation="eager")
    tables = (oracle.model.language_model.embed_tokens, oracle.model.language_model.embed_tokens_per_layer)
    for table in tables:
        assert table.weight.dtype == dtype
        table.embed_scale.copy_(table.embed_scale.to(table.weight.dtype))
    ops = record_model(tmp_path, EngineOptions(), False).target.graph.ops
    factors = [op.arguments[1] for op in ops if op.kind == "scale"]
    assert factors[:2] == [table.embed_scale.item() for table in tables]
    assert error(oracle.float().requires_grad_(False), tmp_path) < TOLERANCES["bf16"]


@pytest.mark.parametrize(
    ("variant", "change"),
    [
        ("gemma3", {"query_pre_attn_scalar": 25}),
        ("gemma4, as E2B", {"sliding_window": 9}),
        ("gemma4, experts", {"top_k_experts": 3}),
        ("qwen3.5", {"rms_norm_eps": 0.009}),
    ],
)
def test_the_tolerance_catches_a_slightly_different_model(tmp_path, variant, change):
    assert error(make(variant), save(make(variant, **change), tmp_path)) > 2 * TOLERANCES["bf16"]
