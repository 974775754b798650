"""Merging guesses, and learning from what was emitted."""

import pytest

from longstride.speculation.tree import ROOT, DraftTree, Odds


def test_equal_guesses_merge_and_the_more_confident_drafter_gets_the_credit():
    tree, shy, bold = DraftTree(), Odds([0.25]), Odds([0.75])
    first = tree.add(ROOT, 7, "shy", shy, 0)
    tree.add(first, 7, "shy", shy, 0)
    assert tree.add(ROOT, 7, "bold", bold, 0) == first
    assert (tree.tokens, tree.parents, tree.drafters) == ([7, 7], [ROOT, first], ["bold", "shy"])
    assert tree.chances() == [0.75, 0.75 * 0.25]
    tree.learn(ROOT, [7])
    assert shy.values[0] > 0.25 and bold.values[0] > 0.75


def test_only_guesses_whose_parent_was_right_are_scored():
    tree, odds = DraftTree(), Odds([0.5] * 4)
    right, wrong = tree.add(ROOT, 1, "", odds, 0), tree.add(ROOT, 2, "", odds, 1)
    tree.add(wrong, 3, "", odds, 2)
    tree.add(right, 3, "", odds, 3)
    assert tree.learn(ROOT, [1]) == right
    assert odds.values[0] > odds.values[2] == odds.values[3] == 0.5 > odds.values[1]
    assert tree.learn(right, [3, 4]) is None
    assert odds.values[3] > odds.values[2] == 0.5


def test_odds_forget_an_old_workload():
    odds = Odds([0.5])
    for trial in range(5000):
        odds.record(0, trial % 4 > 0)
    assert odds.values[0] == pytest.approx(0.75, abs=0.02)
    for _ in range(400):
        odds.record(0, False)
    assert 0 <= odds.values[0] < 0.05
