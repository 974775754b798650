"""Drafters in llama-cpp-python's shape, plugged in as users do."""

import sys

import numpy as np
import pytest

from longstride import LLM, SamplingParams
from tests.support.engine import CheckEverything
from tests.support.models import scripted_model

PARAMS = SamplingParams(max_tokens=21, seed=0, logprobs=2)


@pytest.fixture(scope="module")
def counting(tmp_path_factory):
    return scripted_model(tmp_path_factory.mktemp("counting"), {token: token + 1 for token in range(255)})


@pytest.fixture(autouse=True)
def check_every_guess(monkeypatch):
    monkeypatch.setattr("longstride.loading.load.Planner", CheckEverything)


def count_on(input_ids):
    return input_ids[-1] + np.arange(1, 5)


def complete(folder, drafters, prompts=([1, 2],), params=PARAMS):
    with LLM(folder, drafters=drafters) as llm:
        results = llm.complete(prompts, params)
    for result in results:
        start = result.prompt_token_ids[-1] + 1
        assert result.token_ids == list(range(start, start + 21))
    return [result.speculation for result in results]


def test_it_is_called_with_the_whole_text_as_an_array_of_its_own(counting):
    calls = []

    class DraftModel:
        def __call__(self, input_ids, /, **kwargs):
            calls.append((input_ids.dtype, input_ids.tolist()))
            guesses = count_on(input_ids).astype(np.intc)
            input_ids[:] = 0
            return guesses

    (counts,) = complete(counting, [DraftModel()])
    assert (counts.steps, counts.drafted, counts.accepted) == (5, 16, 16)
    assert calls == [(np.intc, list(range(1, end))) for end in (4, 9, 14, 19)]


@pytest.mark.parametrize("convert", [list, tuple, np.uint8, np.int64, lambda x: np.repeat(x, 2)[::2]])
def test_any_sequence_of_integers_will_do(counting, convert):
    assert complete(counting, [lambda ids: convert(count_on(ids))])[0].accepted == 16


@pytest.mark.parametrize("nothing", [[], np.array([]), np.array([], np.intc)], ids=repr)
def test_an_empty_guess_is_no_fault(counting, caplog, nothing):
    assert complete(counting, [lambda _: nothing])[0].drafted == 0
    assert not caplog.records


def test_a_very_long_guess_is_cut_to_what_the_request_can_use(counting):
    (counts,) = complete(counting, [lambda ids: ids[-1] + np.arange(1, 100_000)])
    assert (counts.steps, counts.drafted) == (2, 19)


def test_drafters_of_one_name_work_side_by_side_and_with_lookup(counting):
    (counts,) = complete(counting, ["lookup", lambda _: [0], lambda ids: count_on(ids)])
    assert (counts.drafted, counts.accepted) == (20, 16)


def test_speculate_false_keeps_a_request_from_the_drafter(counting):
    params = [PARAMS, SamplingParams(max_tokens=21, speculate=False)]
    on, off = complete(counting, [count_on], [[1], [100]], params)
    assert (on.accepted, off.drafted, off.steps) == (16, 0, 21)


FAULTS = {
    "raises": lambda: 1 / 0,
    "exits": sys.exit,
    "none": lambda: None,
    "a scalar": lambda: 3,
    "text": lambda: "abc",
    "floats": lambda: [1.5],
    "booleans": lambda: [True],
    "a matrix": lambda: [[1, 2]],
    "ragged": lambda: [[1], [1, 2]],
    "negative": lambda: [5, -1],
    "past the vocabulary": lambda: [260],
    "past int64": lambda: [2**70],
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_drops_the_drafter_for_that_request_only(counting, caplog, fault):
    faults = []

    def fussy(input_ids):
        if input_ids[0] == 100:
            faults.append(len(input_ids))
            return FAULTS[fault]()
        return count_on(input_ids)

    before, spoiled, after = complete(counting, [fussy], [[1], [100], [200]])
    assert (before.accepted, spoiled.drafted, after.accepted) == (16, 0, 16)
    assert set(faults) == {2}
    (record,) = caplog.records
    assert "Drafter 'fussy' failed" in record.getMessage()


def test_a_drafter_that_calls_its_own_llm_is_dropped_and_does_not_deadlock(counting, caplog):
    with LLM(counting, drafters=[lambda ids: llm.complete(ids)[0].token_ids]) as llm:
        assert llm.complete([1], PARAMS)[0].token_ids == list(range(2, 23))
    assert "cannot call the LLM that it drafts for" in caplog.text
