"""Bias, penalties, ties, logprobs and logits that are not finite, against NumPy."""

import numpy as np
import pytest

from longstride import GenerationError, _native
from tests.support.logits import Logits
from tests.support.statistics import softmax

ISAS = _native.instruction_sets()


def adjusted(logits, prompt, output, *, logit_bias, repetition_penalty, frequency_penalty, presence_penalty):
    logits = logits.copy()
    logits[list(logit_bias)] += list(logit_bias.values())
    seen = list({*prompt, *output})
    logits[seen] *= np.where(logits[seen] > 0, 1 / repetition_penalty, repetition_penalty)
    counts = np.bincount(np.array(output, int), minlength=len(logits))
    return logits - counts * frequency_penalty - (counts > 0) * presence_penalty


@pytest.mark.parametrize(
    "settings", [{"temperature": 0}, {"temperature": 0.7, "top_k": 9, "top_p": 0.8}], ids=str
)
@pytest.mark.parametrize("seed", range(8))
def test_bias_comes_before_penalties_and_both_before_the_filters(seed, settings):
    rng = np.random.default_rng(seed)
    logits, prompt = Logits(rng.normal(-2 * (seed % 2), 1, 37)), rng.choice(37, 12).tolist()
    changes = {
        "logit_bias": {token: rng.normal(0, 2) for token in [*prompt[:4], 36]},
        "repetition_penalty": [1.0, 0.8, 1.6][seed % 3],
        "frequency_penalty": rng.uniform(0, 0.3),
        "presence_penalty": rng.uniform(-0.5, 1),
    }
    output = logits.picks(60, prompt=prompt, **changes, **settings).tolist()
    for position, token in enumerate(output):
        expected = Logits(adjusted(logits.values, prompt, output[:position], **changes))
        assert token == expected.pick(position, **settings)
    assert np.array_equal(logits.output.array()[0], logits.values)


@pytest.mark.parametrize("isa", ISAS)
def test_ties_go_to_the_lower_id(isa):
    values = np.zeros(100)
    values[[17, 33, 70, 99]] = 30
    logits = Logits(values, isa)
    for greedy in ({"temperature": 0}, {"top_k": 1}, {"top_p": 0}, {"temperature": 1e-40}):
        assert set(logits.picks(50, **greedy)) == {17}
    assert set(logits.picks(200, top_k=3)) == {17, 33, 70}
    assert set(logits.picks(200, top_p=0.4)) == {17, 33}
    assert set(logits.picks(200, min_p=1)) == {17, 33, 70, 99}


@pytest.mark.parametrize(
    "off", [{"top_k": 0}, {"top_k": -1}, {"top_k": 50}, {"top_k": 2**31 - 1}, {"top_p": 1}]
)
def test_a_filter_that_keeps_everything_changes_no_pick(off):
    logits = Logits(np.random.default_rng(0).normal(0, 1, 50))
    assert np.array_equal(logits.picks(300, **off), logits.picks(300))


@pytest.mark.parametrize("temperature", [1e-29, 1e-6, 1, 100])
def test_extreme_logits_still_give_the_best_token(temperature):
    logits = Logits([-3e38, -np.inf, 3e38, 0, 1e30])
    assert set(logits.picks(50, temperature=temperature, top_p=0.9, repetition_penalty=0.5)) == {2}


@pytest.mark.parametrize("temperature", [0, 1, 100])
def test_stop_tokens_wait_for_min_tokens(temperature):
    logits = Logits([0, 5000, 0])
    picks = logits.picks(60, prompt=[0] * 10, min_tokens=40, stop_token_ids=[1], temperature=temperature)
    assert (picks == 1).tolist() == [False] * 50 + [True] * 10


def test_ruling_out_every_token_is_an_error():
    with pytest.raises(GenerationError, match="rule out every token"):
        Logits([1, 2]).pick(min_tokens=1, stop_token_ids=[0, 1])


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("bad", [np.nan, -np.nan, np.inf])
def test_one_bad_logit_anywhere_is_an_error(isa, bad):
    for token in range(83):
        values = np.linspace(-1, 1, 83)
        values[token] = bad
        logits = Logits(values, isa)
        with pytest.raises(GenerationError, match="NaN or infinite"):
            logits.pick(temperature=token % 2)
        assert np.isnan(_native.logprobs(logits.runtime, logits.output, 0, 0, 1)[0])


@pytest.mark.parametrize("top", [0, 5, 49_153, 10**6])
def test_logprobs_are_the_log_softmax_with_the_best_first(top):
    logits = Logits(np.random.default_rng(0).normal(0, 4, 49_153).round(1))
    expected = np.log(softmax(logits.values))
    chosen, best = _native.logprobs(logits.runtime, logits.output, 0, 49_152, top)
    order = np.argsort(-expected, kind="stable")[:top]
    assert chosen == pytest.approx(expected[-1], abs=1e-5)
    assert [token for token, _ in best] == order.tolist()
    np.testing.assert_allclose([value for _, value in best], expected[order], atol=1e-5)
