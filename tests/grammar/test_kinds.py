"""Every kind of constraint, through the Python API."""

import json
from typing import Literal

import pytest
from pydantic import BaseModel, Field

from longstride import LLM, RequestError, SamplingParams
from tests.support.grammars import CONSTRAINTS

CHAT = [{"role": "user", "content": "Go on."}]
CLOSE_SOON = {ord('"'): 5, ord("}"): 3}


@pytest.fixture(scope="module")
def llm(tiny_folder):
    with LLM(tiny_folder) as llm:
        yield llm


@pytest.mark.parametrize("kind", CONSTRAINTS)
def test_every_answer_that_stops_is_valid(llm, kind):
    constraint, is_valid = CONSTRAINTS[kind]
    params = SamplingParams(**constraint, n=8, seed=1, temperature=2, max_tokens=150, logit_bias=CLOSE_SOON)
    whole = [answer.text for answer in llm.chat(CHAT, params) if answer.finish_reason == "stop"]
    assert len(set(whole)) > 1
    assert [text for text in whole if not is_valid(text)] == []


def test_a_pydantic_class_reads_its_own_answers(llm):
    class Pet(BaseModel):
        kind: Literal["cat", "dog"]
        age: int = Field(ge=0, lt=30)

    class Owner(BaseModel):
        format: bool
        pets: list[Pet] = Field(min_length=1, max_length=2)

    params = SamplingParams(json_schema=Owner, n=4, seed=0, logit_bias={ord("}"): 50})
    for answer in llm.chat(CHAT, params):
        assert Owner.model_validate_json(answer.text).model_dump() == json.loads(answer.text)


def test_a_stream_and_a_mixed_batch_give_what_a_request_alone_does(llm):
    each = [SamplingParams(**CONSTRAINTS[kind][0], seed=2, max_tokens=80) for kind in ("schema", "regex")]
    each.append(SamplingParams(seed=2, max_tokens=20))
    streamed = ["".join(piece.text for piece in llm.stream("Go on.", params)) for params in each]
    assert [answer.text for answer in llm.complete(["Go on."] * 3, each)] == streamed


def test_a_choice_is_taken_literally(llm):
    options = ["a|b", ".*", 'say "hi" \\', "\x00\x7f\u2028\n", "/ // #"]
    answers = llm.chat(CHAT, SamplingParams(choice=options, n=40, seed=0, temperature=100))
    assert {answer.text for answer in answers} == set(options)


def test_a_choice_may_have_thousands_of_options(llm):
    options = [f"option {number}." for number in range(5000)]
    assert llm.chat(CHAT, SamplingParams(choice=options, seed=0))[0].text in options


@pytest.mark.parametrize(
    ("settings", "param"),
    [
        ({"regex": "a", "choice": ["a"]}, "choice"),
        ({"json_schema": "{"}, "json_schema"),
        ({"json_schema": "[]"}, "json_schema"),
        ({"json_schema": int}, "json_schema"),
        ({"json_schema": {"maximum": float("inf")}}, "json_schema"),
        ({"choice": "yes"}, "choice"),
        ({"choice": []}, "choice"),
        ({"choice": ["a", 1]}, "choice"),
        ({"regex": b"a"}, "regex"),
        ({"grammar": 1}, "grammar"),
        ({"reasoning_budget": -1}, "reasoning_budget"),
    ],
    ids=repr,
)
def test_a_constraint_of_the_wrong_shape_is_refused(settings, param):
    with pytest.raises(RequestError, match=param) as caught:
        SamplingParams(**settings)
    assert caught.value.param == param
