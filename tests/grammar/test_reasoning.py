"""Reasoning is returned apart from the content, and a grammar starts where it ends."""

import json
import random
from itertools import combinations

import pytest

from longstride.speculation.drafters.grammar import GrammarDrafter
from longstride.text.reasoning import ReasoningText
from tests.support.drafters import RandomTrees, RightFor
from tests.support.engine import Rig, load, plain
from tests.support.grammars import GuessOnce, ask, record, valid_under
from tests.support.models import chain, scripted_model
from tests.support.tokens import EOS

SCHEMA = record(n={"type": "integer"})
THOUGHT = "ABCDEFGHIok"
OPENED = "?<think>"  # a template that opens reasoning
UNOPENED = "?\n"


def script(opener, closer, *label):
    """Left alone it says `ABCDEFGHIok`, closes its reasoning, and says `Sure thing`."""
    table = chain("\n", opener, *label, *THOUGHT[:-2], "ok", closer) | chain("Sure", " thing")
    return table | {closer: {"Sure": 0.6, "Here": 0.3, "{": 0.1}} | chain(" ", "4", "}")


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    table = script("<think>", "</think>") | chain("\n\n", "Sure")
    return load(scripted_model(tmp_path_factory.mktemp("thinker"), table), weights="bf16")


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    table = script("<|channel>", "<channel|>", "thought\n")
    folder = scripted_model(tmp_path_factory.mktemp("gemma"), table)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    for entry in tokenizer["added_tokens"]:
        entry["special"] |= "channel" in entry["content"]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return load(folder, weights="bf16")


def parts(sequence):
    done = sequence.completion
    assert "".join(piece.reasoning for piece in sequence.events) == (done.reasoning or "")
    return done.reasoning, sequence.answer.text, done.finish_reason


@pytest.mark.parametrize(
    ("name", "prompt", "reasoning"),
    [
        ("thinker", UNOPENED, THOUGHT),
        ("thinker", OPENED, THOUGHT),
        ("thinker", "?<think>\n\n</think>", None),
        ("thinker", "?<think>\n\n</think>\n\n", None),
        ("thinker", "<think>ok</think>Then?\n", THOUGHT),
        ("gemma", UNOPENED, THOUGHT),
        ("gemma", "?<|channel>thought\n", THOUGHT),
        ("gemma", "?<|channel>thought\n<channel|>", None),
    ],
)
def test_reasoning_is_kept_apart_and_the_grammar_starts_after_it(request, name, prompt, reasoning):
    model = request.getfixturevalue(name)
    assert parts(ask(Rig(model), prompt)) == (reasoning, "Sure thing", "stop")
    assert parts(ask(Rig(model), prompt, json_schema=SCHEMA)) == (reasoning, '{"n": 4}', "stop")


def test_a_model_may_skip_reasoning(thinker):
    assert parts(ask(Rig(thinker), "Sure")) == (None, " thing", "stop")
    assert parts(ask(Rig(thinker), "Sure", json_schema=SCHEMA)) == (None, '{"n": 4}', "stop")


def test_a_raw_prompt_has_no_reasoning(thinker):
    assert plain(thinker, OPENED, temperature=0).text == f"{THOUGHT}</think>Sure thing"


@pytest.mark.parametrize("settings", [{}, {"json_schema": SCHEMA}], ids=["free", "schema"])
@pytest.mark.parametrize("prompt", [OPENED, UNOPENED])
@pytest.mark.parametrize("budget", [0, 1, 5, 10, 11])
def test_a_budget_closes_reasoning_and_the_answer_follows(thinker, budget, prompt, settings):
    alone = ask(Rig(thinker), prompt, reasoning_budget=budget, **settings)
    reasoning = THOUGHT if budget >= 10 else THOUGHT[:budget] or None
    assert parts(alone) == (reasoning, '{"n": 4}' if settings else "Sure thing", "stop")
    unlimited = ask(Rig(thinker), prompt, **settings).answer.token_ids
    rig = Rig(thinker, RightFor(8), GrammarDrafter())
    assert ask(rig, prompt, reasoning_budget=budget, truth=unlimited, **settings).answer == alone.answer


def test_line_ends_after_the_marker_are_few_and_belong_to_neither_part(thinker):
    sequence = ask(Rig(thinker), OPENED, json_schema=SCHEMA, logit_bias={ord("\n"): 100}, reasoning_budget=0)
    assert parts(sequence) == (None, '{"n": 4}', "stop")
    assert sequence.answer.token_ids.count(ord("\n")) == 2


def test_under_a_grammar_the_text_cannot_end_during_reasoning(thinker):
    eager = {"logit_bias": {EOS: 100}}
    assert parts(ask(Rig(thinker), OPENED, **eager)) == (None, "", "stop")
    assert parts(ask(Rig(thinker), OPENED, json_schema=SCHEMA, **eager)) == (THOUGHT, '{"n": 4}', "stop")


def test_stop_strings_look_at_content_alone_and_max_tokens_counts_both(thinker):
    assert parts(ask(Rig(thinker), OPENED, stop=["C", "thi"])) == (THOUGHT, "Sure ", "stop")
    assert parts(ask(Rig(thinker), OPENED, json_schema=SCHEMA, max_tokens=3)) == ("ABC", "", "length")


@pytest.mark.parametrize("place", range(9), ids=[*map(str, range(8)), "bonus"])
def test_the_marker_may_come_at_any_place_in_a_draft(thinker, place):
    free = ask(Rig(thinker), OPENED).answer.token_ids
    start = free.index(thinker.reasoning_style.closer) - place
    guesses = (free[start:] + [EOS] * 8)[:8]
    sequence = ask(Rig(thinker, GuessOnce(start, guesses)), OPENED, json_schema=SCHEMA)
    assert sequence.completion.speculation.accepted == min(place + 1, 8)
    assert sequence.answer == ask(Rig(thinker), OPENED, json_schema=SCHEMA).answer
    assert valid_under(SCHEMA)(sequence.answer.text)


@pytest.mark.parametrize(
    ("after", "draft", "accepted"), [(10, '</think>{"n"', 5), (10, "</think>Here", 1), (3, '</think>{"n"', 0)]
)
def test_a_grammar_starts_in_mid_step_only_if_its_marker_is_accepted(thinker, after, draft, accepted):
    rig = Rig(thinker, GuessOnce(after, thinker.tokenizer.encode(draft)))
    sequence = ask(rig, OPENED, json_schema=SCHEMA)
    assert parts(sequence) == (THOUGHT, '{"n": 4}', "stop")
    assert sequence.completion.speculation.accepted == accepted


@pytest.mark.parametrize("prompt", [OPENED, "?</think>"])
def test_guesses_past_the_end_of_a_grammar_leave_a_clean_stop(thinker, prompt):
    rig = Rig(thinker, GuessOnce(11, [ord("7"), EOS, *b"777"]), GrammarDrafter())
    sequence = ask(rig, prompt, json_schema={"const": 7})
    assert parts(sequence)[1:] == ("7", "stop")
    assert sequence.answer == ask(Rig(thinker), prompt, json_schema={"const": 7}).answer
    assert rig.speculator.drafted["once"] >= 4 or prompt != OPENED


@pytest.mark.parametrize("name", ["thinker", "gemma"])
def test_no_draft_changes_a_sampled_answer_with_reasoning(request, name):
    model, rng = request.getfixturevalue(name), random.Random(name)
    decoys = [model.reasoning_style.opener, model.reasoning_style.closer, EOS, *b'\n{"n4}']
    for seed in range(25):
        settings = {"json_schema": SCHEMA, "seed": seed, "temperature": rng.choice([1, 9]), "logprobs": 2}
        settings["reasoning_budget"] = rng.choice([None, 0, 4, 12])
        alone = ask(Rig(model), UNOPENED, **settings)
        rig = Rig(model, RandomTrees(rng, decoys), GrammarDrafter())
        drafted = ask(rig, UNOPENED, **settings, truth=alone.answer.token_ids)
        assert (drafted.answer, parts(drafted)) == (alone.answer, parts(alone))
        assert alone.answer.finish_reason == "length" or valid_under(SCHEMA)(alone.answer.text)


@pytest.mark.parametrize(
    ("label", "text", "expected"),
    [
        ("", "\n\na\n\nb\n", "a\n\nb"),
        ("thought", "thought\n\na\nb\n\n", "a\nb"),
        ("thought", "thoughtful\n", "thoughtful"),
    ],
)
def test_framing_is_dropped_however_the_text_is_cut(label, text, expected):
    for first, second in combinations(range(len(text) + 1), 2):
        reasoning = ReasoningText(label)
        assert "".join(map(reasoning.push, (text[:first], text[first:second], text[second:]))) == expected
