"""The same bits on every instruction set and platform. A new hash means that every user's answers change."""

import hashlib
import struct

import pytest

from longstride import SamplingParams, _native
from tests.support.engine import load, plain
from tests.support.hybrids import GEMMA4_EXPERTS, GEMMA4_SHARED, QWEN35_EXPERTS
from tests.support.models import random_model

GOLDEN = {
    ("q8", "q8"): "672d684cc15cdb8787d89b1e14e51908",
    ("q4", "q8"): "5230c83acd4618c06983c09e467ede91",
    ("q8", "f16"): "c53f0097385babba14c4a7c31fc02b3d",
    ("q4", "f16"): "e5c8665f3bae28decad36d41220e19c6",
    ("bf16", "f16"): "3123d62a13a78414e70835c8c9b8472e",
}
GOLDEN_HYBRIDS = {
    ("q8", "q8"): "a6a46af1203ed590563f25294d029bdb",
    ("q4", "q8"): "c0ef52a025bcb1e0c1eac34ca167ab99",
    ("q8", "f16"): "2edb2c8b5e5f48b7c95227f4db1546ae",
    ("q4", "f16"): "efcec96e23d785bdfd5b896b428215af",
    ("bf16", "f16"): "0b3c7e02ff412c0cb0b5f4fab75efb3a",
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
MODELS = (
    {"model_type": "llama", "rope_scaling": LLAMA3},
    {"model_type": "qwen2", "hidden_size": 40, "head_dim": 10},
    {"model_type": "qwen3", "rope_scaling": YARN, "use_sliding_window": True, "sliding_window": 20}
    | {"max_window_layers": 1},
)
HYBRIDS = (GEMMA4_SHARED, GEMMA4_EXPERTS, QWEN35_EXPERTS)
SETTINGS = (
    {"temperature": 0},
    {"temperature": 0.9, "top_k": 50, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.1},
    {"temperature": 1.3, "frequency_penalty": 0.3, "presence_penalty": 0.2, "logit_bias": {65: 2.5}},
)


@pytest.mark.parametrize("isa", _native.instruction_sets())
@pytest.mark.parametrize(("weights", "kv"), GOLDEN)
@pytest.mark.parametrize(
    ("models", "golden"), [(MODELS, GOLDEN), (HYBRIDS, GOLDEN_HYBRIDS)], ids=["plain", "hybrid"]
)
def test_logits_picks_and_logprobs_hash_to_the_golden_value(tmp_path, models, golden, weights, kv, isa):
    digest = hashlib.sha256()
    for index, (config, settings) in enumerate(zip(models, SETTINGS, strict=True)):
        model = load(
            random_model(tmp_path / str(index), **config), weights=weights, kv=kv, isa=isa, threads=2
        )
        params = SamplingParams(
            max_tokens=40, seed=7, ignore_eos=True, logprobs=0, prompt_logprobs=0, **settings
        )
        answer = plain(model, "A long stride covers more ground than a short one.", params, sample=index)
        digest.update(b"".join(answer.logits))
        for entry in answer.logprobs:
            digest.update(struct.pack("<id", entry.id, entry.logprob))
    assert digest.hexdigest()[:32] == golden[weights, kv]
