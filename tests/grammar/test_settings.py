"""A constraint beside the other sampling parameters. A finish of "stop" always promises a whole answer."""

import json

import pytest

from longstride import GenerationError
from longstride.speculation.drafters.grammar import GrammarDrafter
from tests.support.drafters import RightFor
from tests.support.engine import Rig, plain
from tests.support.grammars import record
from tests.support.models import VOCABULARY
from tests.support.tokens import EOS, FIRST_WORD, IM_START

FIXED, OPEN = "abcdef", "ab+"
EAGER, ENDLESS = {EOS: 100}, {ord("b"): 100}


@pytest.mark.parametrize(
    ("settings", "text", "finish_reason"),
    [
        ({"regex": FIXED, "stop": "cd"}, "ab", "length"),
        ({"regex": FIXED, "stop": "f"}, "abcde", "length"),
        ({"regex": FIXED, "stop": "fg"}, FIXED, "stop"),
        ({"regex": FIXED, "stop_token_ids": [ord("c")]}, "ab", "length"),
        ({"regex": "ab+c?", "stop_token_ids": [ord("c")], "logit_bias": {ord("c"): 100}}, "ab", "stop"),
        ({"regex": FIXED, "max_tokens": 0}, "", "length"),
        ({"regex": FIXED, "max_tokens": 5}, "abcde", "length"),
        ({"regex": FIXED, "max_tokens": 6}, FIXED, "stop"),
        ({"regex": OPEN, "max_tokens": 4, "logit_bias": ENDLESS}, "abbb", "length"),
        ({"regex": FIXED, "min_tokens": 20}, FIXED, "stop"),
        ({"regex": "", "min_tokens": 20}, "", "stop"),
        ({"regex": OPEN, "min_tokens": 5, "logit_bias": EAGER}, "abbbb", "stop"),
        ({"regex": FIXED, "ignore_eos": True}, FIXED, "stop"),
        ({"regex": OPEN, "ignore_eos": True, "logit_bias": EAGER}, "ab", "stop"),
        ({"regex": FIXED, "logit_bias": {EOS: 100, ord("z"): 100, ord("c"): -100}}, FIXED, "stop"),
        ({"regex": FIXED, "top_k": 1, "top_p": 0.01, "min_p": 1}, FIXED, "stop"),
    ],
    ids=repr,
)
def test_how_an_answer_ends(model, settings, text, finish_reason):
    answer = plain(model, "hi", **settings)
    assert (answer.text, answer.finish_reason) == (text, finish_reason)
    rig = Rig(model, RightFor(8), GrammarDrafter())
    assert rig.run("hi", **settings, truth=[*answer.token_ids, *b"bbb"]).answer == answer


def test_settings_that_rule_out_an_unfinished_answer_are_an_error(model):
    with pytest.raises(GenerationError, match="rule out every token"):
        plain(model, "hi", regex=FIXED, stop_token_ids=[ord("c")], min_tokens=5)


def test_padding_and_special_tokens_are_never_picked(model):
    bias = dict.fromkeys([IM_START, *range(FIRST_WORD, VOCABULARY)], 100)
    assert set(plain(model, "hi", logit_bias=bias, max_tokens=9).token_ids) <= set(bias)
    answer = plain(model, "hi", regex="(?s).{20}", logit_bias=bias)
    assert max(answer.token_ids) < 256
    assert len(answer.text) == 20


@pytest.mark.parametrize("own_options", [{}, {"x-guidance": {"whitespace_flexible": True}}])
def test_no_token_can_go_on_whitespace(model, own_options):
    numbers = {"type": "array", "items": {"enum": [1, 2]}, "minItems": 2, "maxItems": 2}
    schema = record(a=numbers, b=record(c={"type": "boolean"}) | own_options) | own_options
    answer = plain(model, "hi", json_schema=schema, logit_bias=dict.fromkeys(b" \t\r\n", 100))
    assert answer.text == json.dumps(json.loads(answer.text))
