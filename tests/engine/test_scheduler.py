"""Who gets rows and pages, counted in steps."""

import random

import pytest

from longstride import SamplingParams
from longstride.cache import PAGE_SLOTS
from tests.support.engine import Rig, load, plain


@pytest.fixture(scope="module")
def model(tiny_folder):
    return load(tiny_folder)


def add(rig, length, max_tokens, seed):
    prompt = [seed, *random.Random(seed).choices(range(256), k=length - 1)]
    return rig.add(prompt, max_tokens=max_tokens, ignore_eos=True)


def finishing_order(rig, sequences):
    order = []
    while rig.engine.busy:
        rig.step()
        order += [sequence for sequence in sequences if sequence.ended and sequence not in order]
    rig.finish()
    return order


def test_streams_get_a_token_every_step_while_a_long_prompt_is_read(model):
    rig = Rig(model, prefill_rows_beside_decoding=20)
    streams = [add(rig, 4, 100, seed) for seed in range(3)]
    rig.step()
    long = add(rig, 400, 1, seed=3)
    for step in range(1, 20):
        rig.step()
        assert [len(stream.tokens) for stream in streams] == [5 + step] * 3
        assert long.cursor == 20 * step


def test_a_short_prompt_does_not_wait_for_a_long_one(model):
    rig = Rig(model)
    long, short = add(rig, 500, 1, seed=0), add(rig, 30, 1, seed=1)
    rig.step()
    assert short.ended
    assert long.cursor == rig.limits.prefill_rows - 30


def test_a_flood_of_short_prompts_does_not_starve_a_long_one(model):
    rig = Rig(model, prefill_rows=32)
    long = add(rig, 320, 1, seed=0)
    for step in range(20):
        for index in range(4):
            add(rig, 10, 1, seed=1 + 4 * step + index)
        rig.step()
    assert long.ended


def test_requests_beyond_the_batch_wait_their_turn(model):
    rig = Rig(model, sequences=2, express_places=0)
    sequences = [add(rig, 5, 6, seed) for seed in range(7)]
    rig.step()
    assert rig.scheduler.running == sequences[:2]
    assert finishing_order(rig, sequences) == sequences


def test_the_queue_does_not_pass_one_that_waits_for_room(model):
    rig = Rig(model, pages=6, express_places=0)
    first = add(rig, 70, 20, seed=0)
    large, small = add(rig, 150, 3, seed=1), add(rig, 4, 3, seed=2)
    assert finishing_order(rig, [small, large, first]) == [first, large, small]


@pytest.mark.parametrize("limits", [{"sequences": 2}, {"pages": 6}], ids=str)
def test_making_way_for_a_short_request_changes_no_answer(model, limits):
    params = SamplingParams(max_tokens=60, ignore_eos=True, seed=1, logprobs=0)
    prompts = [[seed] * length for seed, length in enumerate([70, 70, *[5] * 6])]
    answers = [plain(model, prompt, params) for prompt in prompts]
    rig, sequences = Rig(model, express_places=2, **limits), []
    for prompt in prompts:
        sequences.append(rig.add(prompt, params))
        rig.step(5)
        add(rig, 8, 1, seed=100 + len(sequences))
        rig.step(2)
    rig.finish()
    assert rig.scheduler.preemptions and [sequence.answer for sequence in sequences] == answers


def test_a_full_cache_preempts_the_youngest_and_never_the_oldest(model):
    rig = Rig(model, pages=6)
    oldest, *others = sequences = [add(rig, 10, 5 * PAGE_SLOTS, seed) for seed in range(3)]
    while not rig.scheduler.preemptions:
        rig.step()
    assert list(rig.scheduler.waiting) == [others[-1]]
    while not oldest.ended:
        length = len(oldest.tokens)
        rig.step()
        assert len(oldest.tokens) == length + 1
    assert finishing_order(rig, sequences) == sequences


def test_the_largest_batch_fits_the_program(model):
    rig = Rig(model)
    sequences = [add(rig, 2 + 3 * (seed % 30), 12, seed) for seed in range(150)]
    sequences += [rig.add([seed], max_tokens=80, ignore_eos=True) for seed in range(150, 230)]
    most = 0
    while rig.engine.busy:
        rig.step()
        most = max(most, len(rig.scheduler.running))
    assert rig.limits.sequences < most <= rig.limits.sequences + rig.limits.express_places
    assert all(sequence.completion.finish_reason == "length" for sequence in sequences)


@pytest.mark.parametrize("steps", [0, 1, 5], ids=["waiting", "in prefill", "decoding"])
def test_a_cancelled_request_hears_nothing_more_and_holds_nothing(model, steps):
    rig = Rig(model)
    sequence = add(rig, 200, 100, seed=0)
    rig.step(steps)
    heard = len(sequence.events)
    rig.engine.remove(sequence)
    assert not rig.engine.busy
    rig.finish()
    assert len(sequence.events) == heard
