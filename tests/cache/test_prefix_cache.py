"""What a request finds of those before it."""

import random

import pytest

from tests.support.engine import Rig, load, plain

PROMPT = random.Random(0).choices(range(256), k=100)


@pytest.fixture(scope="module")
def model(tiny_folder):
    return load(tiny_folder)


@pytest.fixture(scope="module")
def cached(tiny_folder):
    reference = load(tiny_folder)

    def run(rig, prompt, **arguments):
        sequence = rig.run(prompt, max_tokens=4, **arguments)
        assert sequence.answer == plain(reference, prompt, max_tokens=4, **arguments)
        return sequence.completion.cached_tokens

    return run


@pytest.mark.parametrize("length", [1, 2, 31, 32, 33, 64, 65, 100])
def test_a_repeated_prompt_computes_only_its_last_token(model, cached, length):
    rig = Rig(model)
    assert [cached(rig, PROMPT[:length]) for _ in range(3)] == [0, length - 1, length - 1]


@pytest.mark.parametrize("shared", [0, 1, 31, 32, 33, 99])
def test_a_hit_reaches_the_point_of_divergence(model, cached, shared):
    rig = Rig(model)
    cached(rig, PROMPT)
    assert cached(rig, [*PROMPT[:shared], 299, *PROMPT[shared + 1 :], 1]) == shared


def test_the_next_turn_finds_the_last_answer(model, cached):
    rig = Rig(model)
    history = rig.run(PROMPT, max_tokens=40, ignore_eos=True).tokens
    cached(rig, [1, 2, 3])
    assert cached(rig, [*history, 5, 6]) == len(history) - 1


def test_salts_share_nothing_with_each_other(model, cached):
    rig = Rig(model)
    salts = [None, "", "alice", "bob"]
    assert [cached(rig, PROMPT, salt=salt) for salt in salts] == [0] * 4
    assert [cached(rig, PROMPT, salt=salt) for salt in salts] == [99] * 4


def test_salts_share_nothing_within_a_batch_and_do_not_wait_for_each_other(model):
    rig = Rig(model)
    sequences = [rig.add(PROMPT[:60], max_tokens=1, salt=salt) for salt in ("alice", "bob")]
    rig.step()
    assert [sequence.completion.cached_tokens for sequence in sequences] == [0, 0]


def test_the_samples_of_one_prompt_compute_it_once(model):
    rig = Rig(model)
    samples = [rig.add(PROMPT, max_tokens=4, sample=sample) for sample in range(5)]
    rig.finish()
    assert [sample.completion.cached_tokens for sample in samples] == [0, 99, 99, 99, 99]


def test_a_request_for_prompt_logprobs_takes_no_hit_but_leaves_one(model, cached):
    rig = Rig(model)
    assert [cached(rig, PROMPT, prompt_logprobs=1) for _ in range(2)] == [0, 0]
    assert cached(rig, PROMPT) == 99


def test_the_least_recently_used_prefix_goes_first_and_from_its_end(model, cached):
    rig = Rig(model, pages=8)
    old, recent = [1, *PROMPT[:80]], [2, *PROMPT[:80]]
    for prompt in (recent, old, recent, [3, *PROMPT[:80]]):
        cached(rig, prompt)
    assert cached(rig, recent) == 80
    assert cached(rig, old) == 32  # one page went to the third prompt, and one to the last copy
