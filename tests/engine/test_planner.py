"""Which guesses get a row, and what steps are believed to cost. All costs are made up."""

import random
from itertools import pairwise

import pytest

from longstride.speculation.costs import StepCosts
from longstride.speculation.draft import Draft
from longstride.speculation.meter import Meter
from longstride.speculation.planner import Load, Planner
from longstride.speculation.tree import ROOT, Odds


class Subject:
    def __init__(self, length):
        self.tokens = [0] * length


def costs_of(seconds):
    return StepCosts({rows: seconds(rows) for rows in range(1, 256)})


def flat_until_8(rows):
    return max(1, rows / 8)


def draft_of(likelihoods, parents=None, context=10):
    draft = Draft(Subject(context), 32, 32)
    for node, likelihood in enumerate(likelihoods):
        draft.tree.add(parents[node] if parents else node - 1, node, "test", Odds([likelihood]), 0)
    return draft


def plan(costs, drafts, spare_rows=100, max_nodes=32, planner=None):
    load = Load(len(drafts), sum(len(draft.subject.tokens) for draft in drafts), len(drafts), spare_rows)
    planner = planner or Planner(Meter(costs))
    budget = planner.begin(drafts, load, max_nodes)
    for _ in range(2):  # as after two drafters: the second plan knows what the first makes a token worth
        budget.replan()
    return planner.choose(budget)


def test_free_rows_are_filled_and_dear_ones_are_not():
    assert plan(costs_of(flat_until_8), [draft_of([0.7] * 20)]) == [list(range(7))]


def test_nothing_is_checked_where_each_row_costs_a_whole_step():
    assert plan(costs_of(float), [draft_of([0.95] * 20)]) == [[]]


def test_it_looks_past_a_step_in_the_cost():
    costs = costs_of(lambda rows: 1 if rows == 1 else 2.5 * flat_until_8(rows))
    assert plan(costs, [draft_of([0.9])]) == [[]]
    assert plan(costs, [draft_of([0.9] * 20)]) == [list(range(7))]


def test_rows_go_to_the_likeliest_guesses_of_any_sequence():
    drafts = [draft_of([0.1] * 8), draft_of([0.8] * 8), draft_of([0.1, 0.6, 0.1], [ROOT] * 3)]
    assert plan(costs_of(flat_until_8), drafts) == [[], [0, 1, 2, 3], [1]]


def test_a_sequence_that_races_ahead_gives_way_to_a_slow_one():
    drafts = [draft_of([0.9] * 20), draft_of([0.3])]
    assert plan(costs_of(flat_until_8), drafts) == [[0, 1, 2, 3, 4], [0]]


def test_the_budget_shrinks_to_nothing_under_load():
    plans = [plan(costs_of(flat_until_8), [draft_of([0.7] * 8) for _ in range(n)]) for n in (1, 2, 4, 8, 16)]
    assert [sum(map(len, nodes)) for nodes in plans] == [7, 6, 4, 0, 0]


def test_a_long_context_makes_rows_dearer():
    costs = costs_of(flat_until_8)
    costs.per_key = 1e-4
    short, long = (plan(costs, [draft_of([0.6] * 8, context=n)])[0] for n in (10, 20_000))
    assert len(short) == 7 and 0 < len(long) < 4


def test_an_occasional_probe_takes_a_few_rows_that_seem_too_dear():
    planner = Planner(Meter(costs_of(float)))
    counts = [len(plan(None, [draft_of([0.9] * 20)], planner=planner)[0]) for _ in range(240)]
    assert 0 < sum(map(bool, counts)) <= 12
    assert max(counts) <= 3


def test_probes_go_both_ways():
    planner = Planner(Meter(costs_of(flat_until_8)))
    counts = [len(plan(None, [draft_of([0.9] * 20)], planner=planner)[0]) for _ in range(240)]
    assert set(counts) == {4, 7, 10}
    assert counts.count(7) > 220


@pytest.mark.parametrize("seed", range(5))
def test_a_plan_is_a_tree_that_fits(seed):
    rng = random.Random(seed)
    planner, planned = Planner(Meter(costs_of(lambda rows: 1 + rows * seed / 20))), 0
    for _ in range(100):
        drafts = []
        for size in rng.choices(range(40), k=rng.randint(1, 5)):
            parents = [rng.randrange(-1, node) for node in range(size)]
            drafts.append(draft_of(rng.choices([0, 0.3, 0.5, 1, 1], k=size), parents))
        spare_rows, max_nodes = rng.randrange(40), rng.randint(1, 32)
        chosen = plan(None, drafts, spare_rows, max_nodes, planner)
        assert sum(map(len, chosen)) <= spare_rows
        for draft, nodes in zip(drafts, chosen, strict=True):
            assert len(set(nodes)) == len(nodes) <= max_nodes
            assert all(draft.tree.parents[node] in (ROOT, *nodes[:at]) for at, node in enumerate(nodes))
            planned += len(nodes)
    assert planned > 100


def test_costs_never_fall_as_rows_are_added_whatever_was_measured():
    rng, costs = random.Random(0), StepCosts({1: 2.0, 4: 1.0, 8: 3.0, 16: 2.5})
    for _ in range(300):
        costs.record(rng.randint(1, 192), 100, rng.uniform(0, 10), rng.uniform(0, 1))
    seconds = [costs.of_rows(rows) for rows in range(1, 257)]
    assert all(0 < fewer <= more * (1 + 1e-12) for fewer, more in pairwise(seconds))


def test_a_wrong_calibration_is_unlearned_while_the_machine_drifts():
    rng, costs, speed = random.Random(0), costs_of(float), 1.0
    for _ in range(3000):
        rows, speed = rng.choice([1, 2, 4, 8, 16]), min(max(speed * rng.uniform(0.98, 1.02), 0.5), 2)
        costs.record(rows, 1000, speed * flat_until_8(rows) + 0.25, 0.25)
    assert costs.of_rows(4) / costs.of_rows(1) == pytest.approx(1, abs=0.15)
    assert costs.of_rows(16) / costs.of_rows(1) == pytest.approx(2, rel=0.15)
    assert costs.of_rows(1) == pytest.approx(speed, rel=0.15)
    assert costs.per_key == pytest.approx(0.25 / 1000)


def test_one_interrupted_step_hardly_moves_the_costs():
    costs = costs_of(flat_until_8)
    costs.record(1, 1, 1.0, 0.0)
    costs.record(8, 1, 1000.0, 0.0)
    assert costs.of_rows(8) < 1.15


def test_a_machine_that_slows_down_keeps_its_shape():
    costs = costs_of(flat_until_8)
    for _ in range(100):
        costs.record(1, 1, 3.0, 0.0)
    assert [costs.of_rows(rows) for rows in (1, 8, 16)] == pytest.approx([3, 3, 6], rel=0.01)
