"""A matcher that fails in mid-answer fails its request, and no other."""

import pytest

from longstride import LLM, GenerationError, SamplingParams
from longstride.sampling.grammar import masks
from longstride.speculation.drafters.grammar import GrammarDrafter
from tests.support.drafters import RightFor
from tests.support.engine import Rig, plain
from tests.support.grammars import ORDER

# After "xxb" it forces text without end, which exhausts the parser.
TRAP = {"grammar": 'start: /[xy]{2}/ ("a" | "b" pit)\npit: "z" pit', "logit_bias": {ord("b"): 100}}


@pytest.mark.parametrize("speculate", [False, True])
def test_a_matcher_error_is_never_a_finish(model, speculate):
    answer = plain(model, "hi", json_schema=ORDER)
    rig = Rig(model, RightFor(8), GrammarDrafter())
    before = rig.add("hi", json_schema=ORDER)
    doomed = rig.add("hi", **TRAP, speculate=speculate, truth=b"xxbzzzz")
    after = rig.run("hi", json_schema=ORDER)
    with pytest.raises(GenerationError, match="The grammar failed"):
        _ = doomed.completion
    assert not any(piece.completion for piece in doomed.events[:-1])
    assert before.answer == after.answer == answer


def test_a_failure_spoils_neither_the_batch_nor_the_cached_grammar(tiny_folder):
    safe = SamplingParams(**TRAP | {"logit_bias": {ord("a"): 100}}, seed=0)
    with LLM(tiny_folder) as llm:
        with pytest.raises(GenerationError, match="Result 0: The grammar failed") as caught:
            llm.complete(["hi", "hi"], [SamplingParams(**TRAP), safe])
        (again,) = llm.complete("hi", safe)
    assert caught.value.results[0] is None
    assert caught.value.results[1].text == again.text
    assert again.text.endswith("a")


def test_a_guess_that_breaks_a_copy_of_the_matcher_does_no_harm(model):
    settings = TRAP | {"logit_bias": {ord("a"): 100}}
    answer = plain(model, "hi", **settings)
    rig = Rig(model, RightFor(8), GrammarDrafter())
    assert rig.run("hi", **settings, truth=[*answer.token_ids[:2], *b"bzzz"]).answer == answer


def test_a_grammar_with_slow_masks_is_stopped_and_its_neighbours_are_not(model, monkeypatch):
    answer = plain(model, "hi", json_schema=ORDER)
    rig = Rig(model)
    slow, quick = rig.add("hi", regex="[a-c]{40}"), rig.add("hi", json_schema=ORDER)
    culprit, fill = slow.constraint.matcher, masks.fill_next_token_bitmask

    class Clock:
        now = 0.0
        perf_counter = thread_time = staticmethod(lambda: Clock.now)

    def fill_one(matcher, bitmask, row):
        Clock.now += 0.3 * (matcher is culprit)
        fill(matcher, bitmask, row)

    def fill_all(executor, matchers, bitmask):
        for matcher, row in matchers:
            fill_one(matcher, bitmask, row)

    monkeypatch.setattr(masks, "time", Clock)
    monkeypatch.setattr(masks, "fill_next_token_bitmask", fill_one)
    monkeypatch.setattr(masks, "fill_next_token_bitmask_par", fill_all)
    rig.finish()
    with pytest.raises(GenerationError, match="too slow"):
        _ = slow.completion
    assert quick.answer == answer
