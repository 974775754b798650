"""Adapters that the peft library wrote, against its own pass. `pip install peft`, and run with `-s`."""

import random
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.adapters import MODEL, QUESTIONS, trained_adapter
from longstride import LLM, ModelError, SamplingParams, machine
from tests.support import decoders, families
from tests.support.engine import all_logits, load
from tests.support.statistics import mean_divergence

TOKENS = random.Random(0).choices(range(256), k=70)
ALL = {"target_modules": "all-linear"}
HONOURED = {
    "defaults": {},
    "all linear layers": ALL,
    "attention": {"target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"]},
    "rslora": ALL | {"use_rslora": True, "r": 5, "lora_alpha": 3},
    "patterns": ALL
    | {
        "rank_pattern": {"^model.layers.1.mlp.up_proj": 1, "up_proj": 33},
        "alpha_pattern": {r"0\..*[kv]_proj": 2},
    },
    "regular expression": {"target_modules": r".*\.[02]\..*_proj"},
    "exclusions": ALL | {"exclude_modules": ["o_proj"]},
    "layers": {"target_modules": ["q_proj", "down_proj"], "layers_to_transform": [0, 2]},
    "layers by pattern": {"target_modules": ["v_proj"], "layers_to_transform": 1, "layers_pattern": "layers"},
    "output head": {"target_modules": ["lm_head", "k_proj"]},
    "transposed": ALL | {"fan_in_fan_out": True, "lora_dropout": 0.5},
    **{start: ALL | {"init_lora_weights": start} for start in ("gaussian", "orthogonal", "mica", "nora")},
}
WITH_EXPERTS = ("qwen3_moe", "gpt_oss", "lfm2_moe")
REFUSED = {
    "use_dora": {"use_dora": True},
    "modules_to_save": {"modules_to_save": ["norm"]},
    "lora_bias": {"lora_bias": True},
    "lora_embedding_A": {"target_modules": ["embed_tokens"]},
    "trainable_token_indices": {"trainable_token_indices": [1]},
    "layer_replication": {"layer_replication": [[0, 2], [1, 3]]},
    "alora_invocation_tokens": {"alora_invocation_tokens": [5]},
    "init_lora_weights": {"init_lora_weights": "pissa"},
}


def tiny(variant):
    if variant in families.VARIANTS:
        return families.make(variant)
    if variant in decoders.DECODERS:
        return decoders.make(variant)
    sizes = {"vocab_size": 270, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3}
    config = AutoConfig.for_model(
        "llama", num_attention_heads=4, tie_word_embeddings="tied" in variant, **sizes
    )
    return families.randomise(AutoModelForCausalLM.from_config(config))


def adapt(folder, variant, settings):
    """Returns the folders of a base and its adapter, and the logits without and with that."""
    model = tiny(variant)
    base, without = families.save(model, folder / "base"), model(torch.tensor([TOKENS])).logits[0]
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **settings)).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.normal_(0, 0.5 / parameter.shape[-1] ** 0.5)
    model.save_pretrained(folder / "adapter")
    return base, folder / "adapter", without.numpy(), model(torch.tensor([TOKENS])).logits[0].numpy()


@pytest.mark.parametrize(
    ("variant", "name"),
    [
        *(("llama", name) for name in HONOURED),
        ("llama, tied", "output head"),
        *((variant, "all linear layers") for variant in families.VARIANTS if "experts" not in variant),
        *(
            (family, "attention" if family in WITH_EXPERTS else "all linear layers")
            for family in decoders.DECODERS
        ),
    ],
)
def test_settings_give_the_librarys_logits(tmp_path, variant, name):
    base, adapter, without, expected = adapt(tmp_path, variant, HONOURED[name])
    got = all_logits(load(base, lora=adapter, weights="bf16"), TOKENS)
    assert np.linalg.norm(got - expected) < 0.01 * np.linalg.norm(without - expected)


@pytest.mark.parametrize("name", REFUSED)
def test_the_rest_are_refused_by_name(tmp_path, name):
    base, adapter, *_ = adapt(tmp_path, "llama", REFUSED[name])
    with pytest.raises(ModelError, match=name):
        load(base, lora=adapter)


@torch.no_grad()
def test_a_trained_adapter_on_a_real_model_gives_the_librarys_logits():
    with torch.enable_grad():
        adapter = trained_adapter()
    oracle = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), adapter
    )
    with LLM(adapter, weights="bf16") as llm:
        (result,) = llm.chat(
            [{"role": "user", "content": QUESTIONS[0]}], SamplingParams(temperature=0, max_tokens=24)
        )
    tokens = result.prompt_token_ids + result.token_ids
    picks = oracle(torch.tensor([tokens])).logits[0, len(result.prompt_token_ids) - 1 : -1].argmax(1)
    assert result.token_ids == picks.tolist()
    print(f"\n{result.text!r}")
    for weights, limit in (("bf16", 1e-4), ("q8", 0.01)):
        model = load(MODEL, lora=adapter, weights=weights, drafters="none", threads=machine.usable_threads())
        text = tokens + model.tokenizer.encode(topics["specialnames"])[: 256 - len(tokens)]
        expected = oracle(torch.tensor([text])).logits[0].numpy()
        with oracle.disable_adapter():
            effect = mean_divergence(expected, oracle(torch.tensor([text])).logits[0].numpy())
        divergence = mean_divergence(expected, all_logits(model, text))
        print(f"{weights}: KL {divergence:.2g} from PEFT in float32; the base alone is at {effect:.2g}")
        assert divergence < min(limit, effect / 10)
