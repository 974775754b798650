"""`max_draft` is a ceiling on all drafters together, and never a quota."""

import pytest

from longstride.loading.load import make_engine, make_speculator
from longstride.loading.options import EngineOptions
from longstride.speculation.costs import StepCosts
from tests.support.engine import Rig, load
from tests.support.models import scripted_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    table = {token: (token + 1) % 100 for token in range(100)}
    return load(scripted_model(tmp_path_factory.mktemp("counting"), table))


@pytest.fixture
def guesses_by_step(model, monkeypatch):
    """With the real planner, on a machine where a step's every row is free."""
    monkeypatch.setattr(StepCosts, "record", lambda *_: None)

    def run(prompt, **options):
        rig = Rig(model)
        rig.speculator = make_speculator(model, EngineOptions(**options), StepCosts({1: 1.0, 128: 1.0}))
        rig.speculator.planner.meter.clock = lambda: 0.0
        rig.engine.speculator = rig.speculator
        sequences, counts = [rig.add(prompt, max_tokens=90, temperature=0) for _ in range(2)], []
        while rig.engine.busy:
            before = [sequence.drafted for sequence in sequences]
            rig.step()
            counts += [sequence.drafted - count for sequence, count in zip(sequences, before, strict=True)]
        rig.finish()
        return counts

    return run


@pytest.mark.parametrize("ceiling", [1, 2, 7, 40])
def test_each_sequence_reaches_it_and_none_passes_it(guesses_by_step, ceiling):
    def astray(ids):
        return range(150, 190)

    prompt = [*range(100), *range(100)]
    assert max(guesses_by_step(prompt, drafters=["auto", astray], max_draft=ceiling)) == ceiling


def test_it_is_not_filled_with_poor_guesses(guesses_by_step):
    counts = guesses_by_step([0], drafters=[lambda _: range(150, 190)], max_draft=32)
    assert max(counts[:10]) > 5 and max(counts[-10:]) <= 2


def test_zero_turns_speculation_off(model):
    assert make_engine(model, EngineOptions(max_draft=0)).speculator is None
