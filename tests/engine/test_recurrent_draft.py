"""A recurrent draft model cannot take back a token. Drafting for itself, it must still be right."""

import random

import pytest

from longstride import SamplingParams
from longstride.cache import StatePool
from tests.support.drafters import RandomTrees, RightFor
from tests.support.drafting import Watcher, model_drafter
from tests.support.engine import Rig, all_logits, load, plain
from tests.support.hybrids import QWEN35
from tests.support.models import random_model
from tests.support.tokens import EOS

PROMPT = [*random.Random(0).choices(range(256), k=40), EOS, 1, 2, 3, 4]
# The draft model puts the noise on its ten best tokens only.
PARAMS = SamplingParams(max_tokens=50, temperature=0.9, top_k=10, ignore_eos=True, seed=7)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return random_model(tmp_path_factory.mktemp("recurrent"), **QWEN35)


@pytest.fixture(scope="module")
def model(folder):
    return load(folder, draft=folder)


def record_scores(sequence, scores):
    """Adds the position and the bytes of each row of logits that the drafter reads."""
    contenders = sequence.sampler.contenders

    def recording(logits, row, position, count):
        at_root = position == len(sequence.tokens)
        scores.append((position - sequence.prompt_length, at_root, logits.array()[row].tobytes()))
        return contenders(logits, row, position, count)

    sequence.sampler.contenders = recording
    return scores


def assert_right_at_every_root(scores, answer):
    assert all(row == answer.logits[place] for place, at_root, row in scores if at_root)


@pytest.mark.parametrize(
    ("pages", "draft_pages", "draft_states"), [(None, None, 32), (6, None, 3), (None, 7, 32), (None, None, 1)]
)
def test_its_logits_are_the_models_own_whatever_its_cache_went_through(
    model, caplog, pages, draft_pages, draft_states
):
    prompts = [PROMPT[:length] for length in (1, 15, 20, 45, 45)] * 2
    answers = [plain(model, prompt, PARAMS) for prompt in prompts[:5]] * 2
    drafter, program = model_drafter(model, pages=draft_pages)
    drafter.pool.states = StatePool(draft_states, program.copy_state, [EOS])
    rig = Rig(model, RandomTrees(random.Random(0)), drafter, pages=pages, sequences=5, express_places=0)
    sequences = [rig.add(p, PARAMS, truth=a.token_ids) for p, a in zip(prompts, answers, strict=True)]
    scores = [record_scores(sequence, []) for sequence in sequences]
    rig.finish()
    for sequence, answer, found in zip(sequences, answers, scores, strict=True):
        assert sequence.answer == answer
        assert_right_at_every_root(found, answer)
    assert rig.speculator.accepted["model"] > 20
    assert bool(rig.seen["request preempted"]) == bool(pages)
    assert not caplog.records


def test_each_node_is_scored_as_the_text_that_leads_to_it(folder, model):
    watcher, reference = Watcher(), load(folder)
    rig = Rig(model, model_drafter(model)[0], watcher)
    sequence = rig.add(PROMPT, PARAMS)
    scores = record_scores(sequence, [])
    rig.step(2)
    text = sequence.tokens[: len(PROMPT) + 1]
    expected = {
        (1 + len(path), not path, all_logits(reference, [*text, *path])[-1].tobytes())
        for path in [(), *watcher.seen[0].paths()]
    }
    assert set(scores) <= expected
    assert max(place for place, _, _ in scores) > 2


def test_it_catches_up_after_a_long_run_of_another_drafters_guesses(model):
    answer = plain(model, PROMPT, PARAMS)
    drafter, _ = model_drafter(model)
    rig = Rig(model, rival := RightFor(20, length=21), drafter)
    sequence = rig.add(PROMPT, PARAMS, truth=answer.token_ids)
    scores = record_scores(sequence, [])
    rig.step(2)
    rival.length = 0
    rig.finish()
    assert [place for place, at_root, _ in scores if at_root][:2] == [1, 22]
    assert_right_at_every_root(scores, answer)


@pytest.mark.parametrize("failing_pass", [1, 2, 3, 6])
def test_a_pass_that_raises_leaves_no_wrong_state(model, failing_pass):
    answer = plain(model, PROMPT, PARAMS)
    drafter, program = model_drafter(model)
    rig, run = Rig(model, drafter), program.run

    def failing_once(spans):
        done = run(spans)
        if len(program.passes) == failing_pass:
            raise MemoryError
        return done

    program.run = failing_once
    for _ in range(2):  # in a batch, the step is drafted again for each sequence
        sequences = [rig.add(PROMPT, PARAMS) for _ in range(2)]
        scores = [record_scores(sequence, []) for sequence in sequences]
        rig.finish()
        for found in scores:
            assert_right_at_every_root(found, answer)
    assert all(scores)


def test_a_recurrent_and_a_plain_model_draft_for_each_other(folder, tiny_folder, caplog):
    for target, draft in ((folder, tiny_folder), (tiny_folder, folder)):
        model = load(target, draft=draft)
        answer = plain(model, PROMPT, PARAMS)
        sequence = Rig(model, model_drafter(model)[0]).run(PROMPT, PARAMS)
        assert sequence.answer == answer and sequence.drafted
    assert not caplog.records
