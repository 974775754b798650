"""What a request leaves unset comes from generation_config.json."""

import json

import pytest

from longstride import LLM, ModelError, SamplingParams
from tests.support.models import chain, random_model, scripted_model

FILTERS = {"temperature": 0.7, "top_k": 5, "top_p": 0.6, "min_p": 0.4, "repetition_penalty": 5.0}
NEUTRAL = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}


def tokens(llm, **settings):
    params = SamplingParams(**{"seed": 1, "ignore_eos": True, "max_tokens": 50} | settings)
    return llm.complete("abc", params)[0].token_ids


def test_without_defaults_it_is_temperature_1_with_no_filter(llm):
    assert tokens(llm) == tokens(llm, **NEUTRAL)


@pytest.mark.parametrize("name", FILTERS)
def test_a_default_applies_until_the_request_says_otherwise(llm, tmp_path, name):
    with LLM(random_model(tmp_path, generation={name: FILTERS[name]})) as configured:
        assert tokens(configured) == tokens(llm, **{name: FILTERS[name]}) != tokens(llm)
        assert tokens(configured, **{name: NEUTRAL[name]}) == tokens(llm)


def test_do_sample_false_is_greedy(llm, tmp_path):
    with LLM(random_model(tmp_path, generation={"do_sample": False, "temperature": 0.6})) as configured:
        assert tokens(configured) == tokens(llm, temperature=0)
        assert tokens(configured, temperature=1) == tokens(llm)


def test_suppressed_tokens_are_never_picked_unless_the_request_gives_them_a_bias(llm, tmp_path):
    usual = tokens(llm)
    with LLM(random_model(tmp_path, generation={"suppress_tokens": [*usual, 9999]})) as configured:
        assert not set(tokens(configured)) & set(usual)
        assert set(tokens(configured, logit_bias={usual[0]: 0})) & set(usual) == {usual[0]}
        assert tokens(configured, logit_bias=dict.fromkeys(usual, 0)) == usual


def test_generate_suppresses_tokens_too(llm):
    usual = llm.generate([[1, 2]], max_new_tokens=8)[0, 2:].tolist()
    other = llm.generate([[1, 2]], max_new_tokens=8, generation_config={"suppress_tokens": usual})
    assert not set(other[0, 2:].tolist()) & set(usual)


def test_default_lengths_yield_to_the_requests_own(tmp_path):
    with LLM(random_model(tmp_path, generation={"max_new_tokens": 8, "min_new_tokens": 4})) as llm:
        assert len(tokens(llm, max_tokens=None)) == 8
        assert [len(tokens(llm, max_tokens=limit)) for limit in (0, 2, 20)] == [0, 2, 20]
        assert len(tokens(llm, max_tokens=None, min_tokens=12)) == 12


def test_every_listed_eos_token_stops_and_so_does_the_tokenizers(tmp_path):
    folder = scripted_model(
        tmp_path, chain(*"abcdef"), generation={"eos_token_id": [ord("b"), ord("d"), 9999]}
    )
    with LLM(folder) as llm:
        assert [result.text for result in llm.complete(["a", "b", "d"])] == ["", "c", "ef"]


def test_config_json_gives_the_eos_token_if_there_is_no_generation_config(tmp_path):
    (scripted_model(tmp_path, chain(*"abcdef"), eos_token_id=ord("d")) / "generation_config.json").unlink()
    with LLM(tmp_path) as llm:
        assert llm.complete("a")[0].text == "bc"


@pytest.mark.parametrize(
    "values", [{"temperature": -1}, {"top_p": "high"}, {"max_new_tokens": -1}], ids=json.dumps
)
def test_a_bad_default_names_its_file_and_key(tmp_path, values):
    with pytest.raises(ModelError, match=rf"generation_config\.json: '?{next(iter(values))}"):
        LLM(random_model(tmp_path, generation=values))
