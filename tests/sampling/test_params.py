"""Parameters are checked when they are made."""

import math

import numpy as np
import pytest

from longstride import RequestError, SamplingParams

NOT_NUMBERS = [math.nan, math.inf, -math.inf, np.float32("nan"), "1", True, [1], 1j, 10**400]
BAD = {
    "max_tokens": [-1, 1.5, 2**31, *NOT_NUMBERS],
    "min_tokens": [-1, *NOT_NUMBERS],
    "temperature": [-0.1, 101, *NOT_NUMBERS],
    "top_k": [-2, 0.5, *NOT_NUMBERS],
    "top_p": [-0.1, 1.1, *NOT_NUMBERS],
    "min_p": [-0.1, 1.1, *NOT_NUMBERS],
    "repetition_penalty": [0, -1, *NOT_NUMBERS],
    "frequency_penalty": [-2.1, 2.1, *NOT_NUMBERS],
    "presence_penalty": [-2.1, 2.1, *NOT_NUMBERS],
    "seed": [2**64, -(2**63) - 1, 1.0, *NOT_NUMBERS],
    "n": [0, None, 10**6, *NOT_NUMBERS],
    "logprobs": [-1, *NOT_NUMBERS],
    "prompt_logprobs": [-1, *NOT_NUMBERS],
    "logit_bias": [[1], {"1": 1}, {-1: 1}, {1: math.nan}, {1: -math.inf}, {1: 101}, {1: None}],
    "stop": ["", [""], ["a", 1], 1, b"a", {"a": 1}],
    "stop_token_ids": [1, "1", [-1], [1.0], [True], [[1]]],
    "ignore_eos": [1, "no", None],
    "speculate": [0, "no", None],
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_value_gives_one_short_line_that_names_its_parameter(name):
    for value in BAD[name]:
        with pytest.raises(RequestError, match=f"^{name} ") as caught:
            SamplingParams(**{name: value})
        assert caught.value.param == name
        assert "\n" not in str(caught.value) and len(str(caught.value)) < 160


def test_min_tokens_cannot_exceed_max_tokens():
    with pytest.raises(RequestError, match=r"min_tokens must be at most max_tokens \(3\), not 4"):
        SamplingParams(min_tokens=4, max_tokens=3)


def test_numpy_values_become_plain_ones():
    params = SamplingParams(
        seed=np.uint64(2**64 - 1),
        temperature=np.float32(0.5),
        stop_token_ids=np.array([1, 2]),
        logit_bias={np.int32(3): np.float16(1)},
    )
    assert repr(params) == repr(
        SamplingParams(seed=2**64 - 1, temperature=0.5, stop_token_ids=[1, 2], logit_bias={3: 1.0})
    )


def test_later_changes_to_the_callers_containers_do_not_reach_it():
    stop, bias = ["a"], {1: 1.0}
    params = SamplingParams(stop=stop, logit_bias=bias)
    stop.append("")
    bias[1] = math.nan
    assert (params.stop, params.logit_bias) == (("a",), {1: 1.0})
