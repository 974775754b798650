"""`generate`: its inputs, its result and its settings, against `complete`."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from transformers import GenerationConfig

from longstride import LLM, LongstrideError, OptionError, RequestError, SamplingParams
from tests.checkpoints.gguf_files import convert
from tests.support.models import chain, random_model, scripted_model
from tests.support.tokens import BOS, END_OF_TEXT, EOS, IM_START

A, B, C, D, X, Y = b"abcdxy"
PAD = END_OF_TEXT
PROMPT = [A, B, C]


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    table = chain(*"abcd") | chain(*"xy") | chain("1", "<|im_start|>", "2")
    with LLM(scripted_model(tmp_path_factory.mktemp("model"), table)) as llm:
        yield llm


def generated(llm, **arguments):
    return llm.generate([PROMPT], **arguments)[:, len(PROMPT) :].tolist()


def completed(llm, **params):
    return [result.token_ids for result in llm.complete(PROMPT, SamplingParams(**params))]


@pytest.mark.parametrize(
    ("kind", "result"),
    [
        (list, np.ndarray),
        (lambda rows: tuple(map(tuple, rows)), np.ndarray),
        (lambda rows: np.array(rows, np.int32), np.ndarray),
        (lambda rows: torch.tensor(rows, dtype=torch.int32), torch.Tensor),
        (lambda rows: [torch.tensor(row) for row in rows], torch.Tensor),
    ],
)
def test_the_callers_columns_come_first_wherever_the_padding_is(scripted, kind, result):
    rows, mask = [[-1, -1, A], [X, -1, -1], [A, -1, C]], [[0, 0, 1], [1, 0, 0], [1, 0, 1]]
    out = scripted.generate(kind(rows), attention_mask=kind(mask), max_new_tokens=9, pad_token_id=PAD)
    assert type(out) is result
    assert out.dtype == (torch.int64 if result is torch.Tensor else np.int64)
    assert out[:, :3].tolist() == rows
    assert out[:, 3:].tolist() == [[B, C, D, EOS], [Y, EOS, PAD, PAD], [D, EOS, PAD, PAD]]


@pytest.mark.parametrize(
    "mask", [[0, 1, 1, 0, 1], np.array([[0, 1, 1, 0, 1]], bool), torch.tensor([0.0, 1, 1, 0, 1])]
)
def test_masked_tokens_do_not_reach_the_model(llm, mask):
    out = llm.generate(input_ids=[X, A, B, Y, C], attention_mask=mask, max_new_tokens=12)
    assert out[:, 5:].tolist() == completed(llm, temperature=0, max_tokens=12)


def test_without_a_mask_only_a_pad_that_ends_nothing_is_taken_for_padding(llm):
    def answer(row, **arguments):
        return llm.generate([row], max_new_tokens=12, **arguments)[0, len(row) :].tolist()

    assert answer([PAD, PAD, A, PAD, B, PAD], pad_token_id=PAD) == answer([A, PAD, B]) != answer([A, B])
    assert answer([EOS, A], pad_token_id=EOS) == answer([EOS, A]) != answer([A])
    assert answer([PAD, A], pad_token_id=PAD, attention_mask=[1, 1]) == answer([PAD, A]) != answer([A])


@pytest.mark.parametrize(
    ("kind", "pad", "is_removed"),
    [("folder", IM_START, True), ("gguf", IM_START, True), ("gguf", BOS, False), ("gguf", 0, False)],
)
def test_the_tokenizers_pad_comes_before_its_eos(tmp_path, kind, pad, is_removed):
    model = scripted_model(tmp_path / "a", chain(*"abcd") | chain(*"xy"))
    if kind == "gguf":
        model = convert(
            model, metadata={"tokenizer.ggml.padding_token_id": pad, "tokenizer.ggml.bos_token_id": BOS}
        )
    else:
        (model / "special_tokens_map.json").write_text(json.dumps({"pad_token": "<|im_start|>"}))
    with LLM(model) as llm:
        assert llm.generate([[B], [X]], max_new_tokens=9).tolist() == [[B, C, D, EOS], [X, Y, EOS, pad]]
        assert llm.generate([[B], [X]], max_new_tokens=9, pad_token_id=-1)[1, -1] == -1
        assert (llm.generate([A, pad], max_new_tokens=1)[0, -1] == B) == is_removed


@pytest.mark.parametrize(
    "given",
    [
        {"prompts": ["ab", "x"]},
        {"inputs": ["ab", [X]]},
        {"prompts": [[A, B], [X]]},
        {"input_ids": [[A, B], [X]]},
    ],
)
def test_texts_and_ragged_rows_are_padded_after_their_answers(scripted, given):
    out = scripted.generate(**given, max_new_tokens=9)
    assert out.tolist() == [[A, B, C, D, EOS], [X, Y, EOS, EOS, EOS]]


def test_one_prompt_is_a_batch_of_one(scripted):
    for prompt in ("a", [A], np.array([A]), torch.tensor([A])):
        assert scripted.generate(prompt, max_new_tokens=1).tolist() == [[A, B]]
    assert scripted.generate("a", max_new_tokens=0).tolist() == [[A]]


def test_samples_follow_their_prompt_in_order(llm):
    settings = {"seed": 3, "top_k": 0, "max_tokens": 6, "ignore_eos": True}
    out = llm.generate([[A], [X]], do_sample=True, num_return_sequences=3, **settings)
    results = llm.complete([[A], [X]], SamplingParams(n=3, **settings))
    assert out.tolist() == [result.prompt_token_ids + result.token_ids for result in results]


@pytest.mark.parametrize(
    "setting",
    [
        {"temperature": 0.5},
        {"temperature": 0},
        {"top_k": 3},
        {"top_k": 0},
        {"top_p": 0.5},
        {"min_p": 0.4},
        {"repetition_penalty": 5},
        {"frequency_penalty": -2},
        {"presence_penalty": -2},
        {"seed": 0},
    ],
    ids=str,
)
def test_a_setting_of_the_same_name_reaches_the_engine(llm, setting):
    base = {"seed": 1, "max_tokens": 40, "ignore_eos": True}
    expected = completed(llm, **{"top_k": 50} | base | setting)
    assert (
        generated(llm, do_sample=True, **base | setting) == expected != generated(llm, do_sample=True, **base)
    )


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"max_tokens": 1}, [B]),
        ({"max_tokens": None, "max_new_tokens": np.int64(2)}, [B, C]),
        *(({"eos_token_id": ids}, [B, C]) for ids in (C, [D, C], (C,), torch.tensor(C), np.array([C]))),
        ({"eos_token_id": X}, [B, C, D, EOS]),
        ({"eos_token_id": D, "stop_token_ids": [C]}, [B, C]),
        ({"eos_token_id": C, "stop_token_ids": [D]}, [B, C]),
        ({"eos_token_id": X, "ignore_eos": True, "max_tokens": 5}, [B, C, D, EOS, EOS]),
        ({"stop": "bc"}, [B, C]),
        ({"stop_strings": ["cd"], "tokenizer": "unused"}, [B, C, D]),
    ],
    ids=str,
)
def test_where_an_answer_ends(scripted, arguments, expected):
    assert scripted.generate("a", **{"max_new_tokens": 9} | arguments)[0, 1:].tolist() == expected


def test_a_special_token_works_as_a_stop_string(scripted):
    assert scripted.generate("1", stop_strings="<|im_start|>", max_new_tokens=9)[0, 1:].tolist() == [IM_START]


def test_a_minimum_holds_off_the_end(scripted):
    assert scripted.generate("d", min_new_tokens=1, max_new_tokens=9)[0, 1] != EOS
    assert scripted.generate("d", min_new_tokens=1, min_tokens=0, max_new_tokens=9)[0, 1] == EOS


def test_it_is_greedy_unless_do_sample_is_true(llm, recwarn):
    greedy = completed(llm, temperature=0, max_tokens=20)
    assert generated(llm, max_new_tokens=20) == greedy
    assert generated(llm, max_new_tokens=20, do_sample=False, temperature=2) == greedy
    assert not recwarn
    with pytest.warns(UserWarning, match="do_sample=True, so temperature will have no effect"):
        assert generated(llm, max_new_tokens=20, temperature=2) == greedy


def test_the_default_length_is_transformers_and_says_so(llm):
    with pytest.warns(UserWarning, match="Set max_new_tokens") as caught:
        assert len(generated(llm, ignore_eos=True)[0]) == 20
        assert len(generated(llm, min_new_tokens=30)[0]) == 30
    assert {warning.filename for warning in caught} == {__file__}


def test_the_models_defaults_come_before_transformers(llm, tmp_path):
    defaults = {"max_new_tokens": 25, "top_k": 200, "temperature": 1.5}
    with LLM(random_model(tmp_path, generation=defaults)) as configured:
        expected = completed(llm, seed=1, max_tokens=25, top_k=200, temperature=1.5)
        assert generated(configured, do_sample=True, seed=1) == expected
    with LLM(random_model(tmp_path / "greedy", generation={"do_sample": False})) as configured:
        expected = completed(llm, seed=1, max_tokens=9, top_k=50)
        assert generated(configured, do_sample=True, seed=1, max_new_tokens=9) == expected


@pytest.mark.parametrize("kind", [dict, GenerationConfig])
def test_keywords_win_over_the_calls_config_and_that_over_the_llms(tiny_folder, kind):
    with LLM(tiny_folder) as llm:
        llm.generation_config.max_new_tokens = 3
        assert generated(llm) == completed(llm, temperature=0, max_tokens=3)
        llm.generation_config = kind(do_sample=True, top_k=5, top_p=0.3, temperature=0.2, max_tokens=3)
        config = kind(do_sample=True, top_p=0.9, temperature=0.5, max_new_tokens=15, max_length=4096)
        out = generated(llm, generation_config=config, temperature=2, top_p=None, seed=1)
        assert out == completed(llm, top_k=5, top_p=0.9, temperature=2, max_tokens=15, seed=1)
        assert generated(llm, sampling_params={"max_tokens": 9, "seed": 1}) == completed(
            llm, max_tokens=9, seed=1
        )


@pytest.mark.filterwarnings("ignore:The answer is cut")
def test_values_that_change_nothing_are_accepted(llm):
    expected, defaults = generated(llm), GenerationConfig._get_default_generation_params()
    for config in (GenerationConfig(), GenerationConfig(**defaults), defaults, GenerationConfig().to_dict()):
        assert llm.generate([PROMPT], config)[:, 3:].tolist() == expected
    idle = {
        "use_cache": False,
        "num_beams": 1,
        "early_stopping": True,
        "logits_processor": [],
        "use_tqdm": False,
        "logits_to_keep": 1,
        "mm_token_type_ids": torch.zeros(1, 3),
    }
    assert generated(llm, **idle, past_key_values=None, token_type_ids=torch.zeros(1, 3)) == expected


def test_sampling_params_keep_the_engines_meaning(llm):
    values = {"seed": 2, "n": 2, "regex": "[a-c]{30}"}
    expected = completed(llm, **values)
    assert generated(llm, sampling_params=SamplingParams(**values)) == expected
    assert generated(llm, sampling_params=values | {"ignore_eos": None}, pad_token_id=PAD) == expected


def test_torchs_seed_repeats_a_run_in_which_every_row_and_call_differs(llm):
    def run():
        torch.manual_seed(5)
        calls = [llm.generate([PROMPT] * 2, do_sample=True, max_new_tokens=12) for _ in range(2)]
        return [tuple(row) for out in calls for row in out.tolist()]

    with torch.random.fork_rng():
        assert run() == run()
        assert len(set(run())) == 4
        state = torch.get_rng_state()
        generated(llm, max_new_tokens=1), generated(llm, max_new_tokens=1, do_sample=True, seed=1)
        assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"max_length": 20}, ValueError, "Use max_new_tokens"),
        ({"min_length": 5}, ValueError, "Use min_new_tokens"),
        ({"max_new_tokens": None, "generation_config": {"max_length": 50}}, ValueError, "Use max_new_tokens"),
        ({"num_beams": 4}, ValueError, "no beam search: use do_sample"),
        (
            {"generation_config": GenerationConfig(num_beams=2)},
            ValueError,
            "num_beams=2 in generation_config",
        ),
        ({"num_return_sequences": 2}, ValueError, "^num_return_sequences above 1 needs do_sample"),
        ({"num_return_sequences": 0}, ValueError, "^num_return_sequences must be"),
        ({"max_new_tokens": -1}, ValueError, "^max_new_tokens must be"),
        ({"top_p": 2}, ValueError, "top_p must be"),
        ({"do_sample": "no"}, TypeError, "do_sample must be"),
        ({"no_repeat_ngram_size": 2}, ValueError, "Use repetition_penalty"),
        ({"stopping_criteria": [print]}, ValueError, "Use stop_strings"),
        ({"return_dict_in_generate": True}, ValueError, r"use llm\.complete"),
        ({"token_type_ids": torch.tensor([[0, 0, 1]])}, ValueError, "Use attention_mask"),
        ({"mm_token_type_ids": [[0, 1, 0]]}, ValueError, "reads text alone"),
        ({"pixel_values": torch.ones(1, 3, 2, 2)}, ValueError, "reads text alone"),
        ({"temprature": 1}, TypeError, "Did you mean temperature"),
        ({"generation_config": {"colour": 1}}, ValueError, "'colour' in generation_config"),
        ({"generation_config": "fast"}, TypeError, "GenerationConfig or a mapping"),
        ({"prompts": "a"}, ValueError, "not prompts and input_ids"),
        ({"input_ids": None}, ValueError, "either prompts or input_ids"),
        ({"input_ids": []}, ValueError, "input_ids is empty"),
        ({"input_ids": [[A], []]}, ValueError, "empty in row 1"),
        ({"input_ids": [PAD], "pad_token_id": PAD}, ValueError, "only padding"),
        ({"input_ids": [[A], [300]]}, ValueError, "Prompt 1: .* outside the vocabulary"),
        ({"input_ids": [2**63, A], "attention_mask": [0, 1]}, ValueError, "64 bits"),
        ({"input_ids": [A] * 129}, ValueError, "context holds 128"),
        *(({"input_ids": text}, TypeError, "as prompts") for text in ("a", ["a"], np.array(["a"]))),
        *(
            ({"input_ids": ids}, TypeError, "not a token id")
            for ids in ([True], [["a"]], [A, [B]], torch.ones(1, 2), np.ones((1, 1, 2), int))
        ),
        *(({"input_ids": value}, TypeError, "must be a list") for value in (7, b"a")),
        ({"input_ids": {"input_ids": [A]}}, TypeError, r"generate\(\*\*inputs\)"),
        ({"input_ids": [{"role": "user"}]}, TypeError, r"llm\.chat"),
        ({"input_ids": None, "prompts": "a", "attention_mask": [1]}, ValueError, "not with text"),
        ({"attention_mask": [[1, 1, 1]] * 2}, ValueError, "each of 1 prompts, not 2"),
        ({"attention_mask": [1, 1]}, ValueError, "2 entries for 3 tokens"),
        ({"attention_mask": [0, 0, 0]}, ValueError, "hides every token"),
        ({"attention_mask": [1, 1, 2]}, ValueError, "only 0 and 1"),
        *(({"eos_token_id": ids}, TypeError, "eos_token_id holds") for ids in (True, [1.0], "a", [None])),
        ({"eos_token_id": 300}, ValueError, "in eos_token_id is outside"),
        ({"pad_token_id": "a"}, TypeError, "pad_token_id holds"),
        ({"sampling_params": {"seed": 1}}, ValueError, "replaces max_new_tokens"),
        ({"max_new_tokens": None, "sampling_params": {"beams": 1}}, ValueError, "'beams'"),
        ({"max_new_tokens": None, "sampling_params": {"logprobs": 0}}, ValueError, r"use llm\.complete"),
        ({"max_new_tokens": None, "sampling_params": 0.7}, TypeError, "SamplingParams or a mapping"),
        (
            {"max_new_tokens": None, "sampling_params": {}, "generation_config": {"max_length": 9}},
            ValueError,
            "max_length=9",
        ),
        ({"streamer": print}, TypeError, r"put\(\) and end\(\)"),
    ],
)
def test_bad_input_is_named_and_can_be_caught_either_way(llm, arguments, error, message):
    with pytest.raises(error, match=message) as caught:
        llm.generate(**{"input_ids": [PROMPT], "max_new_tokens": 2} | arguments)
    assert isinstance(caught.value, RequestError)
    assert isinstance(caught.value, LongstrideError)


@pytest.mark.parametrize(
    "name", [name for name in vars(GenerationConfig()) if "continuous_batching" not in name]
)
def test_no_field_of_transformers_config_is_unknown(llm, name):
    try:
        outcome = str(generated(llm, generation_config={"do_sample": True, "max_new_tokens": 7} | {name: 7}))
    except RequestError as error:
        outcome = str(error)
    assert "does not know" not in outcome


def test_the_only_device_is_the_cpu(llm):
    assert llm.to("cpu").to(torch.device("cpu:0")).eval() is llm
    for target in ("cuda", torch.float16):
        with pytest.raises(OptionError, match='runs on "cpu"'):
            llm.to(target)


def test_it_imports_no_framework(tiny_folder):
    script = """
import sys, longstride
out = longstride.LLM(sys.argv[1]).generate([[1, 2]] * 2, do_sample=True, min_new_tokens=16, max_new_tokens=16)
print(out.dtype, out.shape, (out[0] == out[1]).all(), {"torch", "transformers"} & set(sys.modules))
"""
    environment = {"PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run(
        [sys.executable, "-c", script, tiny_folder], env=environment, capture_output=True, text=True
    )
    assert (result.stdout, result.stderr) == ("int64 (2, 18) False set()\n", "")
