"""Lookup in earlier requests, with text standing for tokens."""

import random
from array import array

import pytest

from longstride import _native
from longstride.speculation.drafters import history
from longstride.speculation.drafters.history import History
from longstride.speculation.drafters.lookup import LookupDrafter, _priors
from tests.support.engine import Rig, load

SETTINGS = {"max_tokens": 60, "temperature": 1, "ignore_eos": True}


@pytest.fixture(scope="module")
def model(tiny_folder):
    return load(tiny_folder)


def guesses(kept, salt, text):
    index = _native.SuffixIndex()
    index.extend(list(text))
    return [token for token, _, _ in index.guess(0, array("f", _priors()), 32, 32, 0, kept.indexes(salt))]


@pytest.mark.parametrize("salt", [None, "", "a"])
def test_an_earlier_answer_is_guessed(model, salt):
    rig = Rig(model, LookupDrafter())
    first, second = (rig.run("hello", salt=salt, **SETTINGS) for _ in range(2))
    assert first.accepted < 10 and second.accepted > 50


@pytest.mark.parametrize("salts", [("a", "b"), ("a", None), (None, "a"), (None, "")], ids=str)
def test_another_salt_learns_nothing_from_it(model, salts):
    rig = Rig(model, LookupDrafter())
    first, second = (rig.run("hello", salt=salt, **SETTINGS) for salt in salts)
    assert second.completion.speculation == first.completion.speculation


def test_a_cancelled_answer_is_kept_too(model):
    rig = Rig(model, LookupDrafter())
    cancelled = rig.add("hello", **SETTINGS)
    rig.step(30)
    rig.engine.remove(cancelled)
    assert rig.run("hello", **SETTINGS).accepted > 25


def test_no_guess_crosses_the_end_of_a_text():
    kept = History()
    kept.add(None, list(b"abcdef"))
    kept.add(None, list(b"uvwxyz"))
    assert guesses(kept, None, b"abc") == list(b"def")
    assert guesses(kept, None, b"def") == []
    assert guesses(kept, None, b"uvw") == list(b"xyz")


@pytest.mark.parametrize("salts", [1, 3, 50])
def test_it_stays_within_its_bounds_and_always_has_the_latest_text(monkeypatch, salts):
    monkeypatch.setattr(history, "_MAX_VOLUMES", 12)
    rng, kept, names = random.Random(salts), History(400), [str(number) for number in range(salts)]
    for start in range(0, 300_000, 1000):
        salt, text = rng.choice(names), list(range(start, start + rng.choice([5, 5, 30, 90, 900])))
        kept.add(salt, text)
        volumes = [volume for name in names for volume in kept.indexes(name)]
        assert sum(map(len, volumes)) == kept.tokens <= 400
        assert len(kept._volumes) <= len(volumes) <= 12
        assert guesses(kept, salt, text[:-2]) == text[-2:]
    assert guesses(kept, salt, [0, 1, 2]) == []
