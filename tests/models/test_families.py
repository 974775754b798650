"""The families that vary Llama, against transformers in float32, on tiny models that it wrote itself."""

import json
import random
from dataclasses import asdict

import numpy as np
import pytest
import torch
from transformers import AutoConfig, DynamicCache

from longstride.checkpoints import Config
from longstride.errors import ModelError
from longstride.graph import Span
from longstride.models import read_architecture
from tests.engine.test_guarantee import check_in_random_conditions
from tests.support.decoders import DECODERS, make, make_mistral3, save_as_mxfp4, settings_of
from tests.support.engine import all_logits, load
from tests.support.families import FULL, SLIDING, save
from tests.support.models import VOCABULARY, edit_tensors

TOKENS = random.Random(0).choices(range(VOCABULARY), k=80)
# Of the logits' spread. With bf16 the weights are exact, and both sides round keys and values alike.
EXACT, QUANTISED = 0.001, 0.18

SHORT_ROPE = DECODERS["phi3"]["rope_parameters"] | {"factor": 4.0}
VARIATIONS = {
    "qwen3_moe, unnormalised, with dense layers and a window": (
        "qwen3_moe",
        {"norm_topk_prob": False, "num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [1]}
        | {"use_sliding_window": True, "sliding_window": 9},
    ),
    "gpt_oss, its own layers and odd sizes": (
        "gpt_oss",
        {"layer_types": [FULL, SLIDING], "attention_bias": False, "hidden_size": 40, "intermediate_size": 51},
    ),
    "phi3, as Phi-4": ("phi3", {"rope_parameters": None, "sliding_window": None, "hidden_size": 72}),
    "phi3, never long": ("phi3", {"rope_parameters": SHORT_ROPE, "original_max_position_embeddings": 512}),
    "lfm2, as first released": (
        "lfm2",
        {"layer_types": None, "full_attn_idxs": [2], "block_ff_dim": 200, "block_ffn_dim_multiplier": 0.5}
        | {"conv_L_cache": 4, "norm_eps": 0.01, "tie_embedding": False},
    ),
    "lfm2_moe, other routing": (
        "lfm2_moe",
        {"use_expert_bias": False, "norm_topk_prob": False, "routed_scaling_factor": 0.5},
    ),
    "granitemoehybrid, no positions": ("granitemoehybrid", {"position_embedding_type": None}),
    "smollm3, a list and a window": (
        "smollm3",
        {"no_rope_layers": [0, 1], "use_sliding_window": True, "sliding_window": 9},
    ),
}


@pytest.fixture(autouse=True)
def oracles_cache_in_f16(monkeypatch):
    update = DynamicCache.update

    def rounded(cache, keys, values, *others, **options):
        return update(cache, keys.half().float(), values.half().float(), *others, **options)

    monkeypatch.setattr(DynamicCache, "update", rounded)


def error(oracle, model, worst=True):
    """RMS error as a share of the logits' spread: the worst position's, or else the mean."""
    expected = oracle(input_ids=torch.tensor([TOKENS]), use_cache=True).logits[0].numpy()
    errors = np.sqrt(((all_logits(model, TOKENS, 13) - expected) ** 2).mean(axis=1))
    return (errors.max() if worst else errors.mean()) / expected.std()


@pytest.fixture(scope="module", params=DECODERS)
def family(request, tmp_path_factory):
    oracle = make(request.param)
    return oracle, save(oracle, tmp_path_factory.mktemp(request.param))


def test_logits_agree(family):
    oracle, folder = family
    assert error(oracle, load(folder, weights="bf16")) < EXACT
    model = load(folder)
    assert error(oracle, model, worst=False) < QUANTISED

    expected = all_logits(model, TOKENS)[-2:]  # as in prefill, where layers skip the rows that nobody wants
    for start, end, wanted in ((0, 37, 0), (37, 80, 2)):
        model.program.run([Span(TOKENS[start:end], end, (), (5, 4, 3), wanted, window_pages=(5, 4, 3))])
    assert np.array_equal(model.program.logits.array()[:2], expected)


def test_nothing_changes_the_answer(family):
    oracle, folder = family
    check_in_random_conditions(random.Random(oracle.config.model_type), folder, "q8", least_workloads=1)


@pytest.mark.parametrize("name", VARIATIONS)
def test_logits_agree_with_other_settings_however_they_are_spelt(tmp_path, name):
    model_type, changes = VARIATIONS[name]
    oracle = make(model_type, **changes)
    saved = json.loads((save(oracle, tmp_path) / "config.json").read_text())
    assert error(oracle, load(tmp_path, weights="bf16")) < EXACT
    assert described(saved) == described(settings_of(model_type, **changes))


def described(settings):
    return asdict(read_architecture(Config(settings, "config.json")))


@pytest.mark.parametrize("model_type", DECODERS)
def test_what_a_config_leaves_out_is_what_transformers_assumes(model_type):
    needed = ("model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers")
    needed += ("num_attention_heads", "num_key_value_heads", "layer_types", "num_local_experts")
    settings = {key: value for key, value in settings_of(model_type).items() if key in needed}
    whole = json.loads(AutoConfig.for_model(**settings).to_json_string(use_diff=False))
    assert described(settings) == described(whole)


@pytest.mark.parametrize(("text_model", "tied"), [("mistral", False), ("ministral3", True)])
def test_the_text_model_of_mistral3_agrees(tmp_path, text_model, tied):
    oracle = make_mistral3(text_model, tie_word_embeddings=tied)
    assert error(oracle, load(save(oracle, tmp_path), weights="bf16")) < EXACT


def test_mxfp4_experts_run_at_their_own_size(tmp_path):
    oracle = make("gpt_oss")
    plain = load(save(oracle, tmp_path / "plain")).program.weight_bytes
    folder = save_as_mxfp4(oracle, tmp_path / "mxfp4")
    assert error(oracle, load(folder, weights="bf16")) < EXACT
    model = load(folder)
    assert error(oracle, model, worst=False) < QUANTISED
    weights = 2 * 5 * 3 * 64 * 160
    assert 4 < 8.5 - (plain - model.program.weight_bytes) * 8 / weights <= 4.5  # rows this short have padding

    name = "model.layers.1.mlp.experts.down_proj_scales"
    edit_tensors(folder, lambda tensors: tensors | {name: np.full_like(tensors[name], 255)})
    with pytest.raises(ModelError, match=r"down_proj' holds NaN"):
        load(folder)
    edit_tensors(folder, lambda tensors: tensors | {name: tensors[name][:, :, :4].copy()})
    with pytest.raises(ModelError, match=r"'down_proj_scales' of shape \(5, 64, 4\)"):
        load(folder)


@pytest.mark.parametrize(
    ("model_type", "changes", "message"),
    [
        ("qwen3_moe", {"num_experts_per_tok": 6}, "only 5 to choose from"),
        ("qwen3_moe", {"num_experts": 2**31 - 1}, "experts are more than"),
        ("gpt_oss", {"swiglu_limit": 10.0}, "'swiglu_limit' is supported only at 7"),
        ("mistral3", {"text_config": {"model_type": "mistral4"}}, "text model 'mistral4' is not supported"),
        ("phi3", {"rope_parameters": {"rope_type": "linear"}}, "'linear' is not supported for phi3"),
        ("phi3", {"rope_parameters": {"rope_type": "longrope"}}, "'long_factor' is missing"),
        ("phi3", {"rope_parameters": SHORT_ROPE | {"long_factor": [1]}}, "long_factor' must be a list of 6"),
        ("phi3", {"rope_parameters": SHORT_ROPE | {"long_factor": [1e-9] * 6}}, "'long_factor' make a pair"),
        ("lfm2", {"conv_bias": True}, "'conv_bias'"),
        ("lfm2", {"layer_types": ["conv"] * 3}, "no full_attention layer"),
        ("lfm2", {"layer_types": ["conv", SLIDING, FULL]}, "'layer_types' must be"),
        ("granitemoehybrid", {"layer_types": ["mamba", "attention"]}, "Mamba layers"),
        ("granitemoehybrid", {"num_local_experts": 4}, "'num_local_experts'"),
        ("smollm3", {"no_rope_layers": [1]}, "a value for each of 2 layers"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(model_type, changes, message):
    with pytest.raises(ModelError, match=message):
        described(settings_of(model_type, **changes))
