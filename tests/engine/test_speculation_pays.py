"""Speculation never costs much, on a simulated machine whose clock moves by made-up costs."""

import random
from types import SimpleNamespace

import pytest

from longstride.speculation.costs import StepCosts
from longstride.speculation.drafters.callable import CallableDrafter
from longstride.speculation.planner import Planner
from longstride.speculation.speculator import Speculator
from tests.support.engine import Rig, load
from tests.support.models import scripted_model

TOKENS = 1000


def memory_bound(rows):
    return max(1 + 0.03 * (rows - 1), rows / 7)


def compute_bound(rows):
    return 0.3 + 0.7 * rows


class Machine:
    """Stands in for the model's program and for `time`."""

    def __init__(self, program, pass_seconds):
        self._program, self._pass_seconds = program, pass_seconds
        self.now, self.seconds = 0.0, [0.0] * 3

    def __getattr__(self, name):
        return getattr(self._program, name)

    def run(self, spans):
        self.now += self._pass_seconds(sum(len(span[0]) for span in spans))
        return self._program.run(spans)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    table = {token: (token + 1) % 100 for token in range(100)}
    folder = scripted_model(tmp_path_factory.mktemp("counting"), table, max_position_embeddings=2048)
    return load(folder)


@pytest.fixture
def speedup(model, monkeypatch):
    def simulate(machine_cost, *drafters, clients=1, believed=None, settled=False):
        """Each drafter is (seconds a call, its chance of a right guess given the text's length).

        With `settled`, an earlier round of requests has already taught the engine.
        """
        machine, rng = Machine(model.program, machine_cost), random.Random(0)
        for module in ("speculation.speculator", "engine.step"):
            clock = SimpleNamespace(perf_counter=lambda: machine.now)
            monkeypatch.setattr(f"longstride.{module}.time", clock)

        def drafter(name, seconds, accuracy):
            def guess(tokens):
                machine.now += seconds
                return [
                    (tokens[-1] + depth) % 100 if rng.random() < accuracy(len(tokens)) else 200
                    for depth in range(1, 9)
                ]

            return CallableDrafter(guess, 256, name)

        rig = Rig(model)
        costs = StepCosts({rows: (believed or machine_cost)(rows) for rows in (1, 4, 8, 16)})
        made = [drafter(str(index), *settings) for index, settings in enumerate(drafters)]
        rig.engine.program, rig.engine.speculator = machine, Speculator(made, Planner(costs), 32)
        length = TOKENS // min(clients, 4)
        for _ in range(1 + settled):
            start = machine.now
            sequences = [rig.add([client], max_tokens=length, temperature=0) for client in range(clients)]
            rig.finish()
        assert all(len(sequence.completion.token_ids) == length for sequence in sequences)
        return length * machine_cost(clients) / (machine.now - start)

    return simulate


def right(_):
    return 1


def wrong(_):
    return 0


@pytest.mark.parametrize("machine", [memory_bound, compute_bound])
@pytest.mark.parametrize(
    "drafter", [(10, right), (0.001, wrong), (0.5, wrong)], ids=["right but slow", "wrong", "wrong and slow"]
)
def test_a_useless_drafter_settles_within_a_few_percent_of_plain(speedup, machine, drafter):
    assert speedup(machine, drafter, settled=True) > 0.96


@pytest.mark.parametrize(("seconds", "least"), [(0.001, 5), (2, 2.3)])
def test_a_drafter_that_repays_its_time_is_kept_busy(speedup, seconds, least):
    assert speedup(memory_bound, (seconds, right)) > least


def test_a_useless_drafter_does_not_live_off_a_good_one(speedup):
    assert speedup(memory_bound, (0.001, right), (3, wrong)) > 0.9 * speedup(memory_bound, (0.001, right))


@pytest.mark.parametrize("seconds", [0.001, 0.1])
def test_a_drafter_that_comes_good_is_noticed(speedup, seconds):
    assert speedup(memory_bound, (seconds, lambda length: length > TOKENS // 3)) > 1.7


@pytest.mark.parametrize("accuracy", [0.15, 0.3, 0.5])
def test_probing_rows_that_are_truly_dear_costs_little(speedup, accuracy):
    assert speedup(compute_bound, (0.001, lambda _: accuracy)) > 0.97


def test_rows_wrongly_believed_dear_are_found_out(speedup):
    assert speedup(memory_bound, (0.001, lambda _: 0.6), believed=compute_bound) > 1.3


def test_rows_wrongly_believed_free_are_found_out(speedup):
    assert speedup(compute_bound, (0.001, lambda _: 0.4), believed=memory_bound, settled=True) > 0.96


@pytest.mark.parametrize("accuracy", [0.2, 0.9], ids=["prose", "copy"])
@pytest.mark.parametrize("clients", [1, 2, 4, 8, 16])
def test_speculation_gains_while_rows_are_free_and_stands_aside_under_load(speedup, clients, accuracy):
    least = 1.3 if accuracy > 0.5 and clients <= 4 else 0.97
    assert speedup(memory_bound, (0.001, lambda _: accuracy), clients=clients) > least
