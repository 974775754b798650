"""Picks follow the distribution that the settings describe, and are independent of each other."""

import numpy as np
import pytest

from longstride import _native
from longstride.speculation.drafters.callable import CallableDrafter
from tests.support.engine import Rig, all_logits, load
from tests.support.logits import Logits
from tests.support.models import scripted_model
from tests.support.statistics import fits, independent, softmax

VOCABULARIES = [49_152, 151_936]


def filtered(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """Temperature, top-k, top-p and min-p, each on what the one before left."""
    order = np.argsort(-logits, kind="stable")
    kept = softmax(logits[order[: top_k or None]] / temperature)
    kept = kept[: 1 + np.searchsorted(np.cumsum(kept), top_p)]
    kept = kept[kept >= min_p * kept[0]]
    probabilities = np.zeros(len(logits))
    probabilities[order[: len(kept)]] = kept / kept.sum()
    return probabilities


@pytest.mark.parametrize("vocabulary", VOCABULARIES)
@pytest.mark.parametrize(
    ("spread", "settings"),
    [(0, {}), (3, {}), (2, {"temperature": 0.7, "top_p": 0.9})],
    ids=["flat", "peaked", "nucleus"],
)
def test_chi_square_at_full_vocabulary_size(vocabulary, spread, settings):
    logits = Logits(np.random.default_rng(0).normal(0, spread, vocabulary))
    draws, expected = logits.picks(5000, **settings), filtered(logits.values, **settings)
    assert fits(draws, expected)
    ids = np.arange(vocabulary)
    assert fits(draws, expected, order=ids)
    assert fits(draws, expected, order=np.argsort(ids % 64, kind="stable"), bins=64)
    if spread:
        assert not fits(draws, filtered(logits.values * 1.1, **settings))


@pytest.mark.parametrize("vocabulary", VOCABULARIES)
def test_a_long_tail_gets_its_share_and_no_more(vocabulary):
    """Noise with too few bits lets some token of the tail win far too often, or never."""
    values = np.zeros(vocabulary)
    values[1234] = np.log(vocabulary * 49)
    assert fits((Logits(values).picks(5000) != 1234).astype(int), [0.98, 0.02])


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0.3},
        {"temperature": 5},
        {"top_k": 7},
        {"top_p": 0.6},
        {"min_p": 0.2},
        {"top_k": 10, "top_p": 0.7},
        {"temperature": 2, "top_p": 0.3},
        {"temperature": 0.5, "min_p": 0.1},
        {"top_p": 0.5, "min_p": 0.15},
        {"temperature": 1.5, "top_k": 30, "top_p": 0.8, "min_p": 0.25},
    ],
    ids=str,
)
def test_filters_apply_in_order(settings):
    logits = Logits(np.random.default_rng(1).normal(0, 1.5, 101))
    draws, expected = logits.picks(20_000, **settings), filtered(logits.values, **settings)
    assert fits(draws, expected)
    assert set(np.flatnonzero(expected > 1e-3)) <= set(draws)


@pytest.mark.parametrize("isa", _native.instruction_sets())
@pytest.mark.parametrize(
    "settings", [{}, {"top_p": 0.9}, {"top_k": 500, "top_p": 0.95, "min_p": 0.001}], ids=str
)
def test_every_instruction_set_picks_the_same_tokens(isa, settings):
    values = np.random.default_rng(2).normal(0, 2, 50_257)
    assert np.array_equal(Logits(values, isa).picks(50, **settings), Logits(values).picks(50, **settings))


def test_positions_samples_and_seeds_are_independent():
    logits, count = Logits(np.zeros(8)), 20_000
    draws = logits.picks(count + 32, seed=1)
    for lag in (1, 2, 32):
        assert independent(draws[:count], draws[lag : count + lag])
    for neighbour in ({"seed": 1, "sample": 1}, {"seed": 2}, {"seed": 1 + 2**32}, {"seed": -1}):
        others = logits.picks(count + 1, **neighbour)
        assert independent(draws[:count], others[:count])
        assert independent(draws[1 : count + 1], others[:count])
        assert independent(draws[:count], others[1:])
    assert independent(logits.picks(count, seed=1, sample=1), logits.picks(count, seed=2))
    assert not independent(draws, draws)


def test_first_picks_over_consecutive_seeds_follow_the_target():
    logits = Logits(np.log([0.6, 0.3, 0.1]))
    assert fits([logits.pick(seed=seed) for seed in range(20_000)], [0.6, 0.3, 0.1])


def test_a_drafter_with_other_odds_does_not_bend_the_distribution(tmp_path):
    target = {0: 0.6, 1: 0.3, 2: 0.1}
    model = load(scripted_model(tmp_path, dict.fromkeys(target, target)), weights="bf16")
    rng = np.random.default_rng(0)
    rig = Rig(model, CallableDrafter(lambda _: rng.choice(3, 1, p=[0.1, 0.1, 0.8]), 3, "contrary"))
    sequences = [rig.add([0], max_tokens=51, seed=seed) for seed in range(400)]
    rig.finish()
    draws = [token for sequence in sequences for token in sequence.completion.token_ids[1:]]
    probabilities = softmax(all_logits(model, [0])[0, :3].astype(float))
    assert probabilities == pytest.approx(list(target.values()), rel=0.01)
    assert fits(draws, probabilities)
    assert sum(sequence.accepted for sequence in sequences) > 2000
