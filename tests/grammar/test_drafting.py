"""What a grammar does for speculation: it supplies sure guesses, and weeds out hopeless ones."""

import random

import pytest

from longstride.speculation.costs import StepCosts
from longstride.speculation.draft import Draft
from longstride.speculation.drafters.grammar import GrammarDrafter
from longstride.speculation.drafters.lookup import LookupDrafter
from longstride.speculation.meter import Meter
from longstride.speculation.planner import Planner
from longstride.speculation.tree import ROOT, Odds
from tests.support.drafters import RandomTrees, RightFor
from tests.support.engine import Rig, load, plain
from tests.support.grammars import CONSTRAINTS, ORDER, GuessOnce, record, valid_under
from tests.support.models import chain, scripted_model


class FreeRows(StepCosts):
    def __init__(self):
        super().__init__({1: 1.0, 128: 1.001})

    def record(self, *measured):
        pass


def planned_rig(model, *drafters):
    """A rig with the real planner, to which any guess with a chance is worth a row."""
    rig = Rig(model, *drafters)
    rig.speculator.planner = Planner(Meter(FreeRows()))
    return rig


def test_forced_tokens_are_all_accepted(model):
    settings = {"choice": ["a long sentence, all of it forced"], "logprobs": 2}
    sequence = planned_rig(model, GrammarDrafter()).run("hi", **settings)
    counts = sequence.completion.speculation
    assert sequence.answer == plain(model, "hi", **settings)
    assert counts.steps <= 4
    assert counts.drafted - counts.accepted <= 1  # the last token ends the answer, so nothing moves to it


@pytest.mark.parametrize("kind", CONSTRAINTS)
def test_whatever_is_called_forced_is_what_comes_next(model, kind):
    for seed in range(4):
        rig = Rig(model)
        sequence, promises = rig.add("hi", **CONSTRAINTS[kind][0], seed=seed, max_tokens=80), []
        while rig.engine.busy:
            promises.append((len(sequence.tokens), sequence.constraint.copy().forced_tokens()))
            rig.step()
        for at, forced in promises:
            came = sequence.tokens[at : at + len(forced)]
            assert came == forced[: len(came)]


def test_an_illegal_guess_never_gets_a_row(model):
    settings = {"regex": "[a-c]{40}", "temperature": 1}
    answer, fed = plain(model, "hi", **settings), []
    rig = planned_rig(model, RandomTrees(random.Random(0), decoys=b"abcxyz{"), RightFor(2), GrammarDrafter())
    learn = rig.speculator._score_guesses

    def watch(work):
        fed.extend(work.tree.tokens[node] for node in work.nodes)
        learn(work)

    rig.speculator._score_guesses = watch
    assert rig.run("hi", **settings, truth=answer.token_ids).answer == answer
    assert set(fed) == set(b"abc")


def test_pruning_judges_each_guess_after_its_parents(model):
    draft = Draft(Rig(model).add("hi", regex="(ab|cd)[0-9]x"), max_nodes=32, max_depth=32)
    odds, ends = Odds([0.5]), {}
    for text in ("a", "ab", "ad", "ad1", "ab1", "abx", "ab1x", "ab1xx", "z"):
        ends[text] = draft.tree.add(ends.get(text[:-1], ROOT), ord(text[-1]), "test", odds, 0)
    draft.prune(0.0, lambda: False)
    chances = {text: chance for text, node in ends.items() if (chance := draft.tree.chances()[node])}
    assert chances == {"a": 0.5, "ab": 0.5, "ab1": 0.25, "ab1x": 0.25}


def test_a_guess_that_there_was_no_time_to_judge_gets_no_chance(model):
    draft = Draft(Rig(model).add("hi", regex="[a-c]{40}"), max_nodes=32, max_depth=32)
    draft.tree.add(ROOT, ord("a"), "test", Odds([0.5]), 0)
    draft.prune(0.0, out_of_time=lambda: True)
    assert draft.tree.chances() == [0.0]


def test_illegal_guesses_from_the_prompt_never_reach_the_live_matcher(model, caplog, capfd):
    schema, prompt = record(tag={"type": "string", "enum": ["new", "old"]}), '{"tag": null}\n' * 5
    rig = Rig(model, LookupDrafter(), GrammarDrafter())
    answer = rig.run(prompt, json_schema=schema).answer
    assert answer == plain(model, prompt, json_schema=schema)
    assert answer.finish_reason == "stop" and valid_under(schema)(answer.text)
    assert rig.seen["guess rejected"]
    assert (caplog.text, capfd.readouterr().err) == ("", "")


def test_accepted_corrected_bonus_and_forced_tokens_have_the_logprobs_of_plain_decoding(model):
    settings = {"json_schema": ORDER, "logprobs": 3, "temperature": 0}
    prompt = f"Copy this: {plain(model, 'hi', **settings).text}\n"
    answer = plain(model, prompt, **settings)
    assert all(len(entry.top) == 3 and entry.logprob < 0 for entry in answer.logprobs)
    all_right = GuessOnce(1, answer.token_ids[1:5])
    for drafter in (LookupDrafter(), RightFor(2), all_right, GrammarDrafter()):
        sequence = Rig(model, drafter).run(prompt, **settings, truth=answer.token_ids)
        assert sequence.answer == answer
        assert sequence.completion.speculation.accepted >= 4


def test_the_drafter_guesses_that_a_value_closes_and_what_that_forces(tmp_path):
    model = load(scripted_model(tmp_path, chain('"', "x", '",') | chain(" ", "1", "}")))
    schema = record(a={"type": "string"}, long_name={"type": "integer"})
    answer = plain(model, "hi", json_schema=schema, temperature=0)
    rig = Rig(model, GuessOnce(7, [ord("x")]), GrammarDrafter())
    sequence = rig.add("hi", json_schema=schema, temperature=0)
    rig.finish()
    assert sequence.answer == answer
    assert answer.text == '{"a": "x", "long_name": 1}'
    assert sequence.completion.speculation.steps <= 4
