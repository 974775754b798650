"""Whole models in each quantised layout: near their float twins, and with one answer."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from longstride import _native
from longstride.errors import ModelError
from tests.support.engine import all_logits, load
from tests.support.quantized import Scheme, quantized_model, write_tensors

TOKENS = np.random.default_rng(0).integers(0, 300, 70).tolist()
SCHEMES = [
    Scheme("gptq", 4, 128, symmetric=True),
    Scheme("gptq", 3, 16, shuffled=True),
    Scheme("gptq_v2", 8, 64, shuffled=True),
    Scheme("awq", 4, 64),
    Scheme("compressed-tensors", 8, -1, symmetric=True, scale_type="float32"),
    Scheme("compressed-tensors", 4, 32, scale_type="float32"),
]


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_logits_are_the_float_twins_and_the_same_however_they_are_computed(tmp_path, scheme):
    quantized, twin = quantized_model(tmp_path, scheme, model_type="qwen2", intermediate_size=288)
    exact = all_logits(load(twin, weights="bf16"), TOKENS)
    assert np.array_equal(all_logits(load(quantized, weights="bf16"), TOKENS), exact)

    expected = all_logits(load(quantized, isa="portable"), TOKENS)
    rounded_again = all_logits(load(twin, weights="q8"), TOKENS)
    assert np.linalg.norm(expected - exact) < 1.1 * np.linalg.norm(rounded_again - exact)
    for isa in _native.instruction_sets():
        for threads, chunk in [(1, 1), (2, 7), (3, 70)]:
            got = all_logits(load(quantized, isa=isa, threads=threads), TOKENS, chunk)
            assert got.tobytes() == expected.tobytes()


def test_a_bias_of_zeros_needs_no_place_in_the_model(tmp_path):
    folder, _ = quantized_model(tmp_path, Scheme("gptq"))
    expected, tensors = all_logits(load(folder), TOKENS), load_file(folder / "model.safetensors")
    name = "model.layers.0.mlp.down_proj.bias"
    write_tensors(folder, tensors | {name: np.zeros(64, np.float16)})
    assert np.array_equal(all_logits(load(folder), TOKENS), expected)
    with pytest.raises(ModelError, match="no place"):
        load(write_tensors(folder, tensors | {name: np.ones(64, np.float16)}))
