"""An adapter gives the logits of the model that it would merge into, over every family and weight format."""

import math
import random
import shutil

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from tests.checkpoints.gguf_files import convert
from tests.support import decoders, families
from tests.support.adapters import PREFIX, edit_adapter, merged, random_adapter, updates
from tests.support.engine import all_logits, load
from tests.support.hybrids import GEMMA3, GEMMA4_SHARED
from tests.support.models import random_model
from tests.support.quantized import Scheme, quantized_model

TOKENS = random.Random(0).choices(range(256), k=70)


def adapted_logits(base, adapter, **options):
    return all_logits(load(base, lora={"x": adapter}, **options), TOKENS, lora="x")


def assert_near(got, expected, without, share):
    """The error is a small share of what the adapter changes."""
    assert np.linalg.norm(got - expected) < share * np.linalg.norm(without - expected)


@pytest.mark.parametrize(
    "variant", ["gemma4, as E2B", "qwen3.5, experts", "gpt_oss", "phi3", "lfm2", "granite"]
)
def test_logits_are_those_of_transformers_with_merged_weights(tmp_path, variant):
    oracle = families.make(variant) if variant in families.VARIANTS else decoders.make(variant)
    base = families.save(oracle, tmp_path / "base")
    adapter = random_adapter(tmp_path / "adapter", base, modules=r"model\.(?!embed|.*\.experts\.).*")
    without = oracle(torch.tensor([TOKENS])).logits[0].numpy()
    for module, update in updates(adapter).items():
        oracle.get_parameter(f"{module}.weight").add_(1.5 * torch.from_numpy(update))
    expected = oracle(torch.tensor([TOKENS])).logits[0].numpy()
    assert_near(adapted_logits(base, adapter, weights="bf16"), expected, without, 0.01)


def _in_layer(index):
    return lambda module: 1.5 * (f".{index}." in module)


# The settings, how the adapter is written, and each module's scale.
SETTINGS = {
    "rslora": ({"use_rslora": True, "lora_alpha": 3}, lambda _: 3 / math.sqrt(6)),
    "rank and alpha patterns": (
        {
            "rank_pattern": {"^model.layers.1.mlp.up_proj": 1, "up_proj": 33, "proj": 2},
            "alpha_pattern": {r"0\.self_attn\.[kv]_proj": 2.5, "1.mlp.up_proj": 1},
            "ranks": lambda m: 1 if m.endswith("1.mlp.up_proj") else 33 if m.endswith("up_proj") else 6,
        },
        lambda m: {"0.self_attn.k_proj": 2.5 / 6, "0.self_attn.v_proj": 2.5 / 6, "0.mlp.up_proj": 9 / 33,
                   "1.mlp.up_proj": 1}.get(m.removeprefix("model.layers."), 1.5),
    ),
    "part of a fused product": ({"modules": r".*\.(v|up)_proj"}, lambda _: 1.5),
    "a list of targets": ({"target_modules": ["k_proj", "proj"]}, lambda m: 1.5 * m.endswith("k_proj")),
    "a regular expression": ({"target_modules": r".*\.1\..*"}, _in_layer(1)),
    "exclusions": ({"target_modules": "all-linear", "exclude_modules": r".*\.1\..*"}, _in_layer(0)),
    "layers": (
        {"modules": ".*o_proj", "target_modules": ["o_proj"], "layers_to_transform": 0,
         "layers_pattern": "layers"},
        _in_layer(0),
    ),
    "the output head": ({"modules": "lm_head"}, lambda _: 1.5),
}  # fmt: skip


@pytest.mark.parametrize("name", SETTINGS)
def test_settings_decide_the_scales_and_the_modules(tiny_folder, tmp_path, name):
    settings, scale = SETTINGS[name]
    adapter = random_adapter(tmp_path / "adapter", tiny_folder, **settings)
    twin = merged(tmp_path / "merged", tiny_folder, adapter, scale)
    expected, without = (all_logits(load(each, weights="bf16"), TOKENS) for each in (twin, tiny_folder))
    assert_near(adapted_logits(tiny_folder, adapter, weights="bf16"), expected, without, 0.06)


def test_a_tied_head_is_adapted_and_its_embedding_is_not(tmp_path):
    base = random_model(tmp_path / "base", tie_word_embeddings=True)
    table = load_file(base / "model.safetensors")["model.embed_tokens.weight"]
    adapter = random_adapter(tmp_path / "adapter", base, modules="lm_head")
    edit_adapter(adapter, lambda own: own | {f"{PREFIX}lm_head.base_layer.weight": table.astype(np.float16)})
    without = all_logits(load(base, weights="bf16"), TOKENS)
    states = np.linalg.lstsq(table, without.T, rcond=None)[0].T
    expected = without + 1.5 * states @ updates(adapter)["lm_head"].T
    assert_near(adapted_logits(base, adapter, weights="bf16"), expected, without, 0.01)


def test_a_gguf_file_with_permuted_queries_and_keys_gives_the_bits_of_its_source(tmp_path):
    base = random_model(tmp_path / "source")
    adapter = random_adapter(tmp_path / "adapter", base)
    assert np.array_equal(adapted_logits(convert(base), adapter), adapted_logits(base, adapter))


@pytest.mark.parametrize("scheme", [Scheme("gptq", 4, 16, shuffled=True), Scheme("awq", 4, 32)], ids=str)
def test_an_update_reads_inputs_in_their_own_order_whatever_the_scheme(tmp_path, scheme):
    quantized, floats = quantized_model(tmp_path, scheme, model_type="qwen2")
    adapter = random_adapter(tmp_path / "adapter", floats)
    expected = all_logits(load(merged(tmp_path / "merged", floats, adapter), weights="bf16"), TOKENS)
    assert_near(adapted_logits(quantized, adapter), expected, all_logits(load(quantized), TOKENS), 0.1)


@pytest.mark.parametrize("nested", ["model.language_model.", "language_model.model."])
def test_an_adapter_of_a_multimodal_model_applies_to_its_text(tmp_path, nested):
    base = random_model(tmp_path / "base", **GEMMA3)
    adapter = random_adapter(tmp_path / "adapter", base)
    tower = f"{PREFIX}model.vision_tower.encoder.layers.0.self_attn.q_proj"
    seeing = {f"{tower}.lora_A.weight": np.ones((6, 5), "f"), f"{tower}.lora_B.weight": np.ones((5, 6), "f")}
    other = edit_adapter(
        shutil.copytree(adapter, tmp_path / "nested"),
        lambda own: {name.replace(f"{PREFIX}model.", PREFIX + nested): x for name, x in own.items()} | seeing,
    )
    assert np.array_equal(adapted_logits(base, other), adapted_logits(base, adapter))


def test_keys_that_a_shared_layer_never_computes_may_be_adapted(tmp_path):
    base = random_model(tmp_path / "base", **GEMMA4_SHARED)
    whole = random_adapter(tmp_path / "whole", base)
    assert "model.layers.3.self_attn.k_proj" in updates(whole)
    used = random_adapter(tmp_path / "used", base, exclude_modules=r".*\.[23]\.self_attn\.[kv]_proj")
    assert np.array_equal(adapted_logits(base, whole), adapted_logits(base, used))
