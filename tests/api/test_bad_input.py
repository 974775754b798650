"""Each bad input gives one clear message that names the cause."""

import json
from contextlib import contextmanager

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from longstride import LLM, ModelError, OptionError, RequestError, SamplingParams, machine
from tests.support.models import random_model

HI = [{"role": "user", "content": "hi"}]
SHORT = SamplingParams(max_tokens=1)


@contextmanager
def refused(kind, pattern):
    with pytest.raises(kind, match=pattern) as caught:
        yield
    assert "\n" not in str(caught.value) and len(str(caught.value)) < 400


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("", "prompt is empty"),
        ([[]], "prompt is empty"),
        ([1, 300], "Token id 300 in prompt is outside the vocabulary, 0 to 299"),
        ([-1], "Token id -1 "),
        ([2**70], f"Token id {2**70} "),
        ([1, 2.0], "holds 2.0, which is not a token id"),
        ([1, True], "holds True"),
        ([1, "a"], "holds 'a'"),
        ([None], "holds None"),
        (np.ones(2), "holds 1.0"),
        ([[[1]]], r"holds \[1\]"),
        (HI, "not a token id"),
        (None, "must be a string or a list, not None"),
        (5, "not 5"),
        (b"abc", "not b'abc'"),
        ({"prompt": "a"}, "must be a string or a list"),
        ("\ud800", "surrogate"),
        (["a", ""], "^Prompt 1: The prompt is empty"),
        (["a", 1], "^Prompt 1: "),
        ("a" * 128, "128 tokens, which leaves no room"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) and value.isascii() else "",
)
def test_a_bad_prompt(llm, prompt, message):
    with refused(RequestError, message):
        llm.complete(prompt, SHORT)
    assert len(llm.complete("a", SHORT)[0].token_ids) == 1


def test_a_prompt_longer_than_the_context_gives_both_numbers_before_any_stream_begins(llm):
    for call in (llm.complete, llm.stream):
        with refused(RequestError, "129 tokens, but the context holds 128"):
            call("a" * 129)
    with refused(RequestError, "219 tokens, but the context holds 128"):
        llm.chat([{"role": "user", "content": "a" * 200}])


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ("hi", "chat takes messages"),
        ([], "messages is empty"),
        (["hi"], r"messages\[0\] should be an object"),
        (HI[0], "messages must be a string or a list"),
        ([{"content": "hi"}], "role is required"),
        ([{"role": "user"}], "content is required"),
        ([{"role": "user", "content": 1}], "content should be a string or a list"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], r"content\[0\].type is 'image_url'"),
        ([{"role": "user", "content": [{"type": "text", "text": 3}]}], "text should be a valid string"),
        ([HI, 1], "^Prompt 1: messages should be a valid list"),
    ],
    ids=repr,
)
def test_a_bad_conversation(llm, messages, message):
    with refused(RequestError, message):
        llm.chat(messages, SHORT)


def test_an_assistants_absent_content_is_empty(llm):
    spellings = [
        [*HI, {"role": "assistant", **content}, *HI] for content in ({}, {"content": None}, {"content": ""})
    ]
    assert len({tuple(result.prompt_token_ids) for result in llm.chat(spellings, SHORT)}) == 1


def test_chat_without_a_template_points_to_raw_prompts(tmp_path):
    with LLM(random_model(tmp_path, template=None)) as llm, refused(RequestError, "no chat template.*--raw"):
        llm.chat(HI)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"max_tokens": 1}, "must be a SamplingParams"),
        ([SHORT], "one for each of the 2 prompts, not 1"),
        ([SHORT, 0.5], "^Prompt 1: params must be a SamplingParams"),
        (SamplingParams(logit_bias={300: 1}), "Token id 300 in logit_bias"),
        (SamplingParams(stop_token_ids=[2**40]), f"Token id {2**40} in stop_token_ids"),
    ],
)
def test_bad_params(llm, params, message):
    with refused(RequestError, message):
        llm.complete(["a", "b"], params)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "q5"}, "weights must be auto, q8, q4 or bf16, not 'q5'"),
        ({"weights": None}, "weights must be"),
        ({"threads": 0}, "threads must be an integer from 1"),
        ({"threads": 2.0}, "threads must be"),
        ({"context": 1}, "context must be an integer from 2"),
        ({"context": 513}, "513 tokens is longer than the model's own, 512"),
        ({"cache_memory": "lots"}, "'lots'"),
        ({"cache_memory": float("nan")}, "nan"),
        ({"cache_memory": 100}, "of cache, but the cache memory is 100 B"),
        ({"cache_memory": "32KB", "context": 512}, "context of 512 tokens needs"),
        ({"cache_memory": "900TB"}, "Not enough memory for a cache of"),
        ({"drafters": "medusa"}, "lookup, .*'medusa' does not fit"),
        ({"drafters": "none,lookup"}, "'none' does not fit"),
        ({"drafters": [3]}, "3 does not fit"),
        ({"drafters": None}, "None does not fit"),
    ],
)
def test_a_bad_option(tiny_folder, options, message):
    with refused(OptionError, message):
        LLM(tiny_folder, **options)


def test_an_instruction_set_that_this_processor_lacks(tiny_folder, monkeypatch):
    monkeypatch.setenv("LONGSTRIDE_ISA", "altivec")
    with refused(OptionError, "LONGSTRIDE_ISA is 'altivec', but this processor runs only .*portable"):
        LLM(tiny_folder)


@pytest.mark.parametrize(("supported", "warns"), [(["portable"], True), (["avx2", "portable"], False)])
def test_a_load_says_when_only_the_portable_kernels_can_run(
    tiny_folder, monkeypatch, caplog, supported, warns
):
    monkeypatch.setattr("longstride._native.instruction_sets", lambda: supported)
    monkeypatch.setenv("LONGSTRIDE_ISA", "portable")
    LLM(tiny_folder).close()
    assert caplog.text.count("only the portable kernels can run") == warns


def test_too_little_memory(tiny_folder, monkeypatch):
    monkeypatch.setattr(machine, "available_memory", lambda: 1 << 20)
    with refused(OptionError, "Not enough memory: the model needs .* is available. Try weights q4"):
        LLM(tiny_folder)


def test_a_small_cache_shortens_the_context_and_says_so_when_it_matters(tiny_folder):
    with LLM(tiny_folder, cache_memory="32KB") as llm:
        assert 32 <= llm.context < 512
        (result,) = llm.complete("a", SamplingParams(ignore_eos=True))
        assert len(result.token_ids) == llm.context - 1
        with refused(RequestError, f"the context holds {llm.context}"):
            llm.complete("a" * 500)


def test_a_missing_folder(tmp_path):
    with refused(ModelError, "There is no folder .*absent"):
        LLM(tmp_path / "absent")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"model_type": "mamba"},
            "'mamba' is not supported. Longstride runs llama, mistral, .*qwen2, qwen3",
        ),
        ({"model_type": None}, "'model_type' is missing"),
        ({"model_type": "qwen2"}, "no tensor 'model.layers.0.self_attn.q_proj.bias'"),
        ({"hidden_size": 128}, r"has shape \(300, 64\), but its config implies \(300, 128\)"),
        ({"hidden_size": 0}, "'hidden_size' must be an integer"),
        ({"vocab_size": 2**31 - 1}, "embed_tokens.* has shape"),
        ({"num_hidden_layers": 1}, "'model.layers.1.* for which its config has no place"),
        ({"num_hidden_layers": 4096}, "no tensor 'model.layers.2."),
        ({"num_hidden_layers": 2**31 - 1}, "more than the 4096 supported"),
        ({"num_key_value_heads": 3}, "4 attention heads cannot share 3"),
        ({"head_dim": 15}, "head size, 15, must be even"),
        ({"head_dim": None, "num_attention_heads": 128}, "head size, 0"),
        ({"hidden_act": "gelu"}, "'gelu' is not supported"),
        ({"rms_norm_eps": float("nan")}, "'rms_norm_eps' must be a finite number"),
        ({"rope_theta": -1}, "'rope_theta' must be"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "'longrope' is not supported"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "'rope_scaling.low_freq_factor' is missing"),
        ({"partial_rotary_factor": 0.5}, "'partial_rotary_factor' is not supported"),
        ({"model_type": "mistral", "sliding_window": 0}, "'sliding_window' must be"),
        (
            {"model_type": "qwen3", "use_sliding_window": True, "layer_types": ["x", "y"]},
            "'layer_types' must",
        ),
    ],
)
def test_a_config_that_is_unsupported_or_describes_another_model(tmp_path, changes, message):
    path = random_model(tmp_path) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with refused(ModelError, message):
        LLM(tmp_path)


@pytest.mark.parametrize(
    "file", ["model.safetensors", "config.json", "generation_config.json", "tokenizer.json"]
)
@pytest.mark.parametrize("share", [0, 0.001, 0.5, 0.9999])
def test_a_truncated_file(tmp_path, file, share):
    data = (random_model(tmp_path) / file).read_bytes()
    (tmp_path / file).write_bytes(data[: int(len(data) * share)])
    with refused(ModelError, file):
        LLM(tmp_path)


@pytest.mark.parametrize("weights", ["q8", "q4", "bf16"])
@pytest.mark.parametrize("name", ["model.embed_tokens", "model.layers.1.mlp.up_proj", "model.norm"])
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_a_weight_that_is_not_finite(tmp_path, weights, name, value):
    tensors = load_file(random_model(tmp_path) / "model.safetensors")
    tensors[f"{name}.weight"].flat[-1] = value
    save_file(tensors, tmp_path / "model.safetensors")
    with refused(ModelError, f"'{name}.weight' holds NaN"):
        LLM(tmp_path, weights=weights)


def test_a_tokenizer_larger_than_the_model(tmp_path):
    with (
        LLM(random_model(tmp_path, vocab_size=200)) as llm,
        refused(RequestError, "Token id 257 .* 0 to 199"),
    ):
        llm.chat(HI)
