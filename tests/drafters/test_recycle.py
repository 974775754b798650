"""Guesses recycled from the logits of earlier rows."""

import math

import pytest

from longstride import GenerationError
from longstride.speculation.drafters import recycle
from longstride.speculation.drafters.callable import CallableDrafter
from longstride.speculation.drafters.recycle import RecycleDrafter
from tests.support.drafting import Watcher
from tests.support.engine import Rig, load
from tests.support.models import scripted_model

POISON = 250


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    table = {token: (token + 1) % 100 for token in range(100)} | {200: {201: 0.6, 202: 0.4}, 201: 200}
    return load(scripted_model(tmp_path_factory.mktemp("counting"), table, poison=[POISON]))


@pytest.fixture
def drafter(model):
    return RecycleDrafter(model.program.runtime)


def test_what_followed_a_token_is_grown_into_a_tree(model, drafter):
    rig = Rig(model, drafter)
    first, second = (rig.run([20], max_tokens=40, temperature=0) for _ in range(2))
    assert first.accepted == 0
    assert second.accepted > 2 * second.steps


def test_runners_up_are_guessed_though_never_emitted(model, drafter):
    watcher = Watcher()
    sequence = Rig(model, drafter, watcher).run([201], max_tokens=20, temperature=0)
    assert 202 not in sequence.tokens
    assert any(202 in seen.tree.tokens for seen in watcher.seen)


def test_rejected_guesses_teach_it_too(model, drafter):
    watcher = Watcher()
    rig = Rig(
        model, CallableDrafter(lambda ids: [50, 51] if ids[0] == 0 else [], 256, "wrong"), drafter, watcher
    )
    assert rig.run([0], max_tokens=4, temperature=0).accepted == 0
    rig.run([49], max_tokens=4, temperature=0)
    assert (51, 52) in watcher.seen[-1].paths()


@pytest.mark.parametrize("salts", [("a", "b"), ("a", None), (None, "a"), (None, "")], ids=str)
def test_another_salt_learns_nothing_from_it(model, drafter, salts):
    watcher = Watcher()
    rig = Rig(model, drafter, watcher)
    _, second = (rig.run([20], max_tokens=40, temperature=0, salt=salt) for salt in salts)
    assert second.accepted == 0
    assert 1 not in watcher.guessed_at(second)


def test_the_table_stays_within_its_bound(model, drafter, monkeypatch):
    monkeypatch.setattr(recycle, "_MAX_ENTRIES", 50)
    rig = Rig(model, drafter)
    for salt in "abc":
        rig.run([20], max_tokens=40, temperature=0, salt=salt)
        assert len(drafter._table) == 50


def test_logits_that_are_not_finite_leave_no_trace(model, drafter, caplog):
    rig = Rig(model, CallableDrafter(lambda _: [POISON], 256, "poison"), drafter)
    rig.run([0], max_tokens=20, temperature=0)
    failed = rig.run([0], max_tokens=5, temperature=0, logit_bias={POISON: 100})
    with pytest.raises(GenerationError):
        _ = failed.completion
    assert all(math.isfinite(share) for _, shares in drafter._table.values() for share in shares.values())
    assert rig.run([0], max_tokens=20, temperature=0).accepted > 10
    assert not caplog.records
