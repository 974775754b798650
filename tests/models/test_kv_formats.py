"""The cache's formats: which one is used, what it takes, and what 8 bits cost. checks/ has real models."""

import random

import numpy as np
import pytest

from longstride import LLM, OptionError, SamplingParams
from longstride._native import CHUNK_SLOTS, KvFormat
from longstride.graph import cache_formats
from tests.support.drafters import RandomTrees
from tests.support.engine import Rig, all_logits, load, plain
from tests.support.hybrids import GEMMA4_SHARED, QWEN35
from tests.support.models import VOCABULARY, edit_tensors, random_model
from tests.support.statistics import mean_divergence

TOKENS = random.Random(0).choices(range(VOCABULARY), k=400)
WIDE = {"hidden_size": 128, "head_dim": 128, "num_attention_heads": 2, "num_key_value_heads": 1}


def logits_of(folder, **options):
    return all_logits(load(folder, **options), TOKENS)


def divergence(folder):
    return mean_divergence(*(logits_of(folder, weights="bf16", kv=kv) for kv in ("f16", "q8")))


def with_outliers(folder, model_type, size):
    """Gives the first layer's keys two dimensions of that size, among those that rotate slowest."""
    name = "k_proj.bias" if model_type == "qwen2" else "k_norm.weight"

    def edit(tensors):
        for tensor in tensors:  # scores and logits then spread about as a real model's do
            tensors[tensor] = tensors[tensor] / (
                1.7 if tensor.endswith(("proj.weight", "head.weight")) else 1
            )
        tensors[f"model.layers.0.self_attn.{name}"][[62, 127]] = size, -size
        return tensors

    edit_tensors(
        random_model(folder, model_type=model_type, rope_theta=1e6, num_hidden_layers=3, **WIDE), edit
    )
    return folder


@pytest.mark.parametrize(("weights", "kv"), [("auto", "q8"), ("q8", "q8"), ("q4", "q8"), ("bf16", "f16")])
def test_auto_is_f16_only_with_bf16_weights(tmp_path, weights, kv):
    folder = random_model(tmp_path)
    automatic = logits_of(folder, weights=weights)
    for named in ("q8", "f16"):
        assert np.array_equal(logits_of(folder, weights=weights, kv=named), automatic) == (named == kv)


def test_an_unknown_format_is_refused(tmp_path):
    with pytest.raises(OptionError, match="kv must be auto, q8 or f16, not 'q4'"):
        LLM(tmp_path, kv="q4")


def test_q8_nearly_doubles_the_context_that_fits_with_a_draft_model_too(tmp_path):
    folder = random_model(tmp_path, max_position_embeddings=1 << 16, **WIDE)
    for draft in (None, folder):
        q8, f16 = (load(folder, kv=kv, draft=draft, cache_memory="16MB").context for kv in ("q8", "f16"))
        assert q8 / f16 == pytest.approx(2 * 128 / (128 + 4), rel=0.01)  # each 128 bytes have a float scale


@pytest.mark.parametrize("bias", [0, 15, 30, 50, 150, 500])
def test_large_key_biases_cost_no_accuracy(tmp_path, bias):
    assert 0 < divergence(with_outliers(tmp_path, "qwen2", bias)) <= 0.001


@pytest.mark.parametrize("model_type", ["qwen2", "qwen3"])
def test_only_a_layer_that_8_bits_would_spoil_keeps_f16(tmp_path, monkeypatch, model_type):
    def page_bytes(size, kv):
        return load(with_outliers(tmp_path / f"{size}{kv}", model_type, size), kv=kv).program.page_bytes

    assert page_bytes(0, "q8") == page_bytes(30, "q8") < page_bytes(500, "q8") < page_bytes(500, "f16")
    assert divergence(tmp_path / "500q8") <= 0.001
    monkeypatch.setattr(cache_formats, "MAX_Q8_SCORE", np.inf)
    assert divergence(tmp_path / "500q8") > 0.001


@pytest.mark.parametrize("kv", [kv.name for kv in KvFormat])
@pytest.mark.parametrize("config", [{}, GEMMA4_SHARED, QWEN35], ids=["llama", "gemma4", "qwen3.5"])
def test_trees_across_a_chunk_change_no_answer(tmp_path, config, kv):
    folder = random_model(tmp_path, **config)
    params = SamplingParams(max_tokens=30, seed=5, logprobs=3, ignore_eos=True)
    reference, model = load(folder, kv=kv), load(folder, kv=kv, threads=3)
    for short in (2, 4, 7):
        prompt = TOKENS[: CHUNK_SLOTS - short]
        answer, rig = plain(reference, prompt, params), Rig(model, RandomTrees(random.Random(short)))
        assert rig.run(prompt, params, truth=answer.token_ids).answer == answer
        assert rig.seen["non-first branch accepted"]
