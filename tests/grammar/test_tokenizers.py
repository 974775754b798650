"""Forced text comes out byte for byte, whatever a tokenizer would make of it."""

import json

import pytest
import tokenizers

from longstride.speculation.drafters.grammar import GrammarDrafter
from tests.support.engine import Rig, load, plain
from tests.support.grammars import ORDER, ask, valid_under
from tests.support.models import random_model
from tests.support.tokens import END_OF_TEXT, EOS
from tests.text.conftest import build_sentencepiece


@pytest.mark.parametrize("style", ["first", "prepend", "never"])
def test_sentencepiece_adds_and_drops_no_space(tmp_path, style):
    folder = random_model(tmp_path, generation={"eos_token_id": 2})
    build_sentencepiece(style).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "</s>"}))
    model = load(folder)
    for text in (" hi hi é", "hi  hi</s>a▁b <think> c"):
        assert ask(Rig(model), "hi", choice=[text]).answer.text == text
    for seed in range(4):
        settings = {"json_schema": ORDER, "seed": seed, "temperature": 1, "max_tokens": 200}
        answer = plain(model, "hi", **settings)
        assert valid_under(ORDER)(answer.text)
        assert Rig(model, GrammarDrafter()).run("hi", **settings).answer == answer


def test_a_special_tokens_text_is_forced_as_ordinary_text(model):
    text = "<|im_start|> and <|im_end|> are text"
    answer = plain(model, "hi", json_schema={"const": text})
    assert (json.loads(answer.text), answer.finish_reason) == (text, "stop")


def test_forced_text_is_not_normalised(tmp_path):
    path = str(random_model(tmp_path) / "tokenizer.json")
    backend = tokenizers.Tokenizer.from_file(path)
    backend.normalizer = tokenizers.normalizers.NFC()
    backend.save(path)
    assert plain(load(tmp_path), "hi", choice=["cafe\u0301 noir"]).text == "cafe\u0301 noir"


@pytest.mark.parametrize("ignore_eos", [False, True])
def test_any_of_a_models_end_tokens_ends_a_whole_answer(tmp_path, ignore_eos):
    model = load(random_model(tmp_path, generation={"eos_token_id": [END_OF_TEXT, EOS]}))
    for end in (END_OF_TEXT, EOS):
        answer = plain(model, "hi", regex="ab+", logit_bias={end: 100}, ignore_eos=ignore_eos)
        assert (answer.token_ids, answer.text, answer.finish_reason) == ([*b"ab", end], "ab", "stop")


def test_forced_text_takes_the_tokens_that_a_real_tokenizer_gives_it(smol_model):
    model, text = load(smol_model), '{"customer_name": "Ångström", "items": [12, 345]}'
    assert plain(model, "hi", choice=[text]).token_ids == model.tokenizer.encode(text)
