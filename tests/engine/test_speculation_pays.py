"""Speculation never costs much, on a simulated machine whose clock moves by made-up costs."""

import random
from functools import partial
from statistics import mean

import pytest

from longstride.cache import PagePool
from longstride.speculation.costs import StepCosts
from longstride.speculation.drafters.callable import CallableDrafter
from longstride.speculation.drafters.model import ModelDrafter
from longstride.speculation.meter import Meter
from longstride.speculation.planner import Planner
from longstride.speculation.speculator import Speculator
from tests.support.engine import Rig, load
from tests.support.models import scripted_model

TOKENS = 1000


def memory_bound(rows):
    return max(1 + 0.03 * (rows - 1), rows / 7)


def compute_bound(rows):
    return 0.3 + 0.7 * rows


def experts(rows):
    """A row uses one expert in sixteen, and pays for those that no other row has brought in."""
    return 0.4 + 0.6 * 16 * (1 - (15 / 16) ** rows)


def small_model(rows):
    """A twelfth of the size, so that it reads a prompt about ten times as fast."""
    return max(0.12, 0.015 * rows)


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


class Timed:
    """Stands in for a program, and moves the clock by what each pass would cost."""

    def __init__(self, program, pass_seconds, clock):
        self._program, self.pass_seconds, self._clock = program, pass_seconds, clock
        self.seconds, self.rows = [0.0] * 3, 0

    def __getattr__(self, name):
        return getattr(self._program, name)

    def run(self, spans):
        rows = sum(len(span[0]) for span in spans)
        self.rows += rows
        self.seconds[0] = self.pass_seconds(rows)
        self._clock.now += self.seconds[0]
        return self._program.run(spans)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """It counts to 100, over and over. Its draft model errs on three tokens in ten, and cannot tell which.

    From 100 it counts to 200, where its draft model is sure of itself and always wrong.
    """
    table = {token: token // 100 * 100 + (token + 1) % 100 for token in range(200)}
    guesses = dict.fromkeys(range(200), 255)
    for token in range(100):
        first, second = (255, 254) if token % 10 in (2, 3, 7) else (table[token], 255)
        guesses[token] = {first: 0.7, second: 0.2, 253: 0.1}
    guesses |= {token: {253: 0.7, 254: 0.2, 255: 0.1} for token in (253, 254, 255)}
    target, draft = (
        scripted_model(tmp_path_factory.mktemp("counting"), script, max_position_embeddings=2048)
        for script in (table, guesses)
    )
    return load(target, draft=draft)


class Simulation:
    """An engine with the real policy.

    Each of `drafters` is (seconds a call, its chance of a right guess given the answer's length so far).
    `draft` gives the cost of a draft model's pass, if there is to be one.
    """

    def __init__(self, model, machine, *drafters, draft=None, believed=None):
        self.clock, self._rng, self._rounds = Clock(), random.Random(0), 0
        made = [self._drafter(str(index), *settings) for index, settings in enumerate(drafters)]
        if draft:
            self.draft = Timed(model.draft.program, draft, self.clock)
            made.append(ModelDrafter(self.draft, PagePool.of(self.draft), model.draft.context))
        costs = StepCosts({rows: (believed or machine)(rows) for rows in (1, 4, 8, 16)})
        self.rig = Rig(model)
        self.speculator = self.rig.engine.speculator = (
            Speculator(made, Planner(Meter(costs, self.clock)), 32) if made else None
        )
        self.rig.engine.program = Timed(model.program, machine, self.clock)

    def _drafter(self, name, seconds, accuracy):
        def guess(tokens):
            self.clock.now += seconds
            chance, last = accuracy(len(tokens) - self._prompt), tokens[-1]
            return [
                last // 100 * 100 + (last + depth) % 100 if self._rng.random() < chance else 200
                for depth in range(1, 9)
            ]

        return CallableDrafter(guess, 256, name)

    def run(self, length, *, clients=1, prompt=1, start=0):
        """Answers new prompts that arrive together. Returns the mean seconds to a first token, and after."""
        self._prompt, self._rounds, began = prompt, self._rounds + 1, self.clock.now
        sequences = [
            self.rig.add([start + client] * prompt, max_tokens=length, temperature=0, salt=str(self._rounds))
            for client in range(clients)
        ]
        firsts, lasts = {}, {}
        while self.rig.engine.busy:
            self.rig.step()
            for sequence in sequences:
                if sequence.events:
                    firsts.setdefault(sequence, self.clock.now)
                if sequence.ended:
                    lasts.setdefault(sequence, self.clock.now)
        assert all(len(sequence.completion.token_ids) == length for sequence in sequences)
        return mean(firsts.values()) - began, mean(lasts.values()) - mean(firsts.values())


@pytest.fixture
def simulation(model):
    return partial(Simulation, model)


@pytest.fixture
def speedup(simulation):
    def simulate(machine, *drafters, clients=1, settled=False, **settings):
        """With `settled`, an earlier round of requests has already taught the engine."""
        simulated, length = simulation(machine, *drafters, **settings), TOKENS // min(clients, 4)
        for _ in range(1 + settled):
            start = simulated.clock.now
            simulated.run(length, clients=clients)
        return length * machine(clients) / (simulated.clock.now - start)

    return simulate


@pytest.fixture
def draft_gain(simulation):
    def simulate(machine, *drafters, draft=small_model, rounds=3, **workload):
        """How much faster a fresh engine decodes with the draft model than without."""
        seconds = []
        for each in (None, draft):
            simulated = simulation(machine, *drafters, draft=each)
            seconds.append(sum(simulated.run(**workload)[1] for _ in range(rounds)))
        return seconds[0] / seconds[1]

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


@pytest.mark.parametrize(("accuracy", "believed"), [(0.3, memory_bound), (0.9, experts), (1, experts)])
def test_with_experts_guesses_are_checked_only_as_deep_as_pays(speedup, accuracy, believed):
    best = max(sum(accuracy**depth for depth in range(rows)) / experts(rows) for rows in range(1, 10))
    got = speedup(experts, (0.001, lambda _: accuracy), believed=believed, settled=True)
    assert got > max(0.9 * best, 0.96)


def test_rows_wrongly_believed_dear_are_found_out(speedup):
    assert speedup(memory_bound, (0.001, lambda _: 0.6), believed=compute_bound) > 1.3


def test_rows_wrongly_believed_free_are_found_out(speedup):
    assert speedup(compute_bound, (0.001, lambda _: 0.4), believed=memory_bound, settled=True) > 0.96


@pytest.mark.parametrize("accuracy", [0.2, 0.9], ids=["prose", "copy"])
@pytest.mark.parametrize("clients", [1, 2, 4, 8, 16])
def test_speculation_gains_while_rows_are_free_and_stands_aside_under_load(speedup, clients, accuracy):
    least = 1.3 if accuracy > 0.5 and clients <= 4 else 0.97
    assert speedup(memory_bound, (0.001, lambda _: accuracy), clients=clients) > least


def copying(length):
    """As lookup on an edit: lost in the first words and at a few changes, and otherwise right."""
    return length > 6 and length % 60 > 1


WORKLOADS = {
    "chat": ([], {"prompt": 30, "length": 100}),
    "edit": ([(0.001, copying)], {"prompt": 200, "length": 150}),
    "brief answers to long prompts": ([], {"prompt": 400, "length": 12}),
    "text that it always gets wrong": ([], {"prompt": 30, "length": 100, "start": 100}),
}


@pytest.mark.parametrize("machine", [memory_bound, compute_bound])
@pytest.mark.parametrize("clients", [1, 4, 8])
@pytest.mark.parametrize("workload", WORKLOADS)
def test_a_draft_model_slows_no_workload(draft_gain, workload, clients, machine):
    drafters, settings = WORKLOADS[workload]
    assert draft_gain(machine, *drafters, clients=clients, rounds=6 if clients == 1 else 2, **settings) > 0.97


@pytest.mark.parametrize(("prompt", "least"), [(30, 1.55), (600, 1.3)])
def test_a_draft_model_speeds_up_prose(draft_gain, prompt, least):
    assert draft_gain(memory_bound, prompt=prompt, length=200) > least


def test_a_draft_model_as_slow_as_the_model_costs_little(draft_gain):
    assert draft_gain(memory_bound, draft=memory_bound, prompt=30, length=200) > 0.97


def test_a_draft_model_comes_back_when_the_text_suits_it(simulation):
    simulated = simulation(memory_bound, draft=small_model)
    for start in (100, 100, 100, 0, 0):
        _, seconds = simulated.run(200, prompt=30, start=start)
    assert 200 / seconds > 1.5


def test_long_prompts_are_tried_again_while_short_ones_keep_the_draft_model_busy(simulation):
    simulated = simulation(memory_bound, draft=small_model)
    simulated.speculator._drafters[0].account.reading_trust.value = 0.0  # as after a wasted reading
    for _ in range(5):
        simulated.run(20)
        _, seconds = simulated.run(200, prompt=300)
    assert 200 / seconds > 1.3


def test_a_draft_model_that_was_timed_on_a_busy_machine_is_found_out(simulation):
    simulated = simulation(memory_bound, draft=lambda rows: 8 * small_model(rows))
    simulated.draft.pass_seconds = small_model
    for _ in range(4):
        _, seconds = simulated.run(200, prompt=30)
    assert 200 / seconds > 1.5


@pytest.mark.parametrize("clients", [1, 4, 8])
def test_a_draft_model_delays_no_first_token(simulation, clients):
    plain, drafted = (
        simulation(memory_bound, draft=draft).run(30, clients=clients, prompt=150)[0]
        for draft in (None, small_model)
    )
    assert drafted == pytest.approx(plain)


def test_a_stream_keeps_its_guesses_beside_a_long_prompt(simulation):
    simulated = simulation(memory_bound, (0.001, right), draft=small_model)
    simulated.run(50)
    stream, rig = simulated.rig.add([0], max_tokens=900, temperature=0), simulated.rig
    rig.step(2)
    later, before, steps = rig.add([1] * 1000, max_tokens=1), len(stream.tokens), 0
    while not later.events:
        rig.step()
        steps += 1
    assert len(stream.tokens) - before > 3 * steps


def test_a_draft_model_rests_while_a_cheaper_drafter_is_right_and_then_catches_up(simulation):
    simulated = simulation(memory_bound, (0.001, lambda length: length < 300), draft=small_model)
    simulated.run(300, prompt=100)
    rows = simulated.draft.rows
    simulated.run(290, prompt=100)
    assert simulated.draft.rows == rows
    simulated.run(1200, prompt=100)
    assert simulated.speculator.accepted["model"] > 150


@pytest.mark.parametrize(
    ("state", "machine", "draft", "workload"),
    [
        ("working", memory_bound, small_model, {}),
        ("too_slow", memory_bound, memory_bound, {}),
        ("no_rows", compute_bound, small_model, {"clients": 8}),
        ("inaccurate", memory_bound, small_model, {"start": 100}),
        ("prefill", memory_bound, small_model, {"clients": 4, "prompt": 1500, "length": 12}),
        ("unread", memory_bound, small_model, {"prompt": 1500, "length": 12}),
    ],
)
def test_an_idle_drafter_has_its_reason(simulation, state, machine, draft, workload):
    simulated = simulation(machine, draft=draft)
    simulated.run(**{"length": 200} | workload)
    assert simulated.speculator.steps.most_common(1)[0][0] == ("model", state)
