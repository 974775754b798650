"""Sliding-window layers keep only what is near a sequence's end, and that changes no answer."""

import random

import pytest

from longstride import LLM, SamplingParams
from longstride.cache import PAGE_SLOTS, pages_for
from longstride.loading import budget
from longstride.loading.options import EngineOptions
from tests.support.drafters import RandomTrees
from tests.support.drafting import model_drafter
from tests.support.engine import Rig, load, plain
from tests.support.hybrids import GEMMA3
from tests.support.models import random_model

TEXT = random.Random(0).choices(range(256), k=1200)
PARAMS = SamplingParams(max_tokens=40, ignore_eos=True, seed=1, logprobs=0)


@pytest.fixture(scope="module", params=[8, 32, 33, 70], ids="window {}".format)
def folder(request, tmp_path_factory):
    settings = GEMMA3 | {"sliding_window": request.param, "max_position_embeddings": 2048}
    return random_model(tmp_path_factory.mktemp("sliding"), **settings)


@pytest.fixture(scope="module")
def model(folder):
    return load(folder, draft=folder)


@pytest.mark.parametrize("seed", range(4))
def test_answers_survive_a_pool_that_is_far_too_small_for_their_prompts(model, seed):
    rng = random.Random(seed)
    prompts = [TEXT[: rng.randrange(500)] + rng.choices(range(256), k=rng.randint(1, 70)) for _ in range(5)]
    answers = [plain(model, prompt, PARAMS) for prompt in prompts]
    size = model.program.most_window_pages + rng.choice([0, 3, 14])
    rig = Rig(model, RandomTrees(rng), window_pages=size, pages=rng.choice([22, None]))
    started = []
    for index in rng.choices(range(5), k=12):
        started.append((rig.add(prompts[index], PARAMS, truth=answers[index].token_ids), answers[index]))
        rig.step(rng.randrange(12))
        if rig.scheduler.running and rng.random() < 0.3:
            rig.scheduler.remove(paused := rng.choice(rig.scheduler.running))
            rig.engine.add(paused)
    rig.finish()
    assert all(sequence.answer == answer for sequence, answer in started)
    assert rig.pool.windows._untouched <= size and any(sequence.cached_tokens for sequence, _ in started)


def test_a_prefix_is_reused_only_while_its_last_window_is_there(model):
    early, late = [*TEXT[:200], 1, 2], [*TEXT[:1150], 1, 2]
    answers = [plain(model, prompt, PARAMS) for prompt in (early, late)]
    rig = Rig(model, window_pages=model.program.most_window_pages + 4)
    rig.run(TEXT, PARAMS)
    sequences = [rig.run(prompt, PARAMS) for prompt in (late, early, early)]
    assert [sequence.cached_tokens for sequence in sequences] == [1150, 0, 201]
    assert [sequence.answer for sequence in sequences] == [answers[1], answers[0], answers[0]]


def test_a_draft_model_with_windows_is_always_right_about_itself(model):
    params = SamplingParams(max_tokens=100, temperature=0, ignore_eos=True)
    answer = plain(model, TEXT[:500], params)
    drafter, _ = model_drafter(model)
    drafter.pool.windows.size = model.draft.program.most_window_pages
    rig = Rig(model, drafter)
    sequence, roots = rig.add(TEXT[:500], params), {}
    contenders = sequence.sampler.contenders

    def recording(logits, row, position, count):
        if position == len(sequence.tokens):
            roots[position - 500] = logits.array()[row].tobytes()
        return contenders(logits, row, position, count)

    sequence.sampler.contenders = recording
    rig.finish()
    assert len(roots) > 5 and roots == {place: answer.logits[place] for place in roots}


def test_a_context_fits_a_cache_that_could_not_hold_all_its_layers(folder):
    with LLM(folder, threads=1) as llm:
        (expected,) = llm.complete(TEXT, PARAMS)
        page = llm._session.model.program.page_bytes  # and as much again for the sliding layer
    with LLM(folder, threads=1, context=2048, cache_memory=(pages_for(2048) + 12) * page) as llm:
        assert llm.complete(TEXT, PARAMS)[0].logprobs == expected.logprobs


def fit(left, page, window, most, max_positions=1 << 17, state=0, **options):
    return budget.fit(
        EngineOptions(**options),
        weight_bytes=0,
        page_bytes=page,
        window_page_bytes=window,
        most_window_pages=most,
        state_bytes=state,
        max_positions=max_positions,
        available=left + budget._WORKING_BYTES,
    )


def test_the_budget_never_overspends_and_one_sequence_always_fits():
    rng = random.Random(0)
    for _ in range(4000):
        page, window, most = rng.randint(1, 50), rng.randint(1, 500), rng.randint(1, 40)
        context, state = rng.choice([None, rng.randint(2, 1 << 14)]), rng.choice([0, rng.randint(1, 2000)])
        pages = pages_for(context or 1)
        room = pages * page + min(pages, most) * window + state + int(2 ** rng.uniform(0, 19)) - 1
        left, memory = rng.choice([(room, None), (1 << 40, room)])
        fitted = fit(left, page, window, most, 1 << 14, state, context=context, cache_memory=memory)
        assert fitted.pages * page + fitted.window_pages * window + fitted.states * state <= room
        assert min(most, fitted.pages) <= fitted.window_pages <= fitted.pages
        assert (context or fitted.context) == fitted.context <= fitted.pages * PAGE_SLOTS


@pytest.mark.parametrize(
    ("page", "window", "most", "left", "memory", "windows", "context"),
    [
        (3 << 16, 12 << 15, 25, 2 << 30, None, 28, 1 << 17),
        (5 << 17, 29 << 17, 41, 8 << 30, None, 7, 1 << 17),
        (5 << 17, 29 << 17, 41, 8 << 30, 2 << 30, 5, 62_336),
    ],
    ids=["Gemma 4 E2B", "Gemma 3 4B", "Gemma 3 4B in 2 GB"],
)
def test_a_long_context_leaves_windows_for_other_sequences(
    page, window, most, left, memory, windows, context
):
    fitted = fit(left, page, window, most, cache_memory=memory)
    assert (fitted.window_pages // most, fitted.context) == (windows, context)


def test_long_prompts_run_together_in_a_cache_that_is_short_of_a_context(folder):
    page = load(folder).program.page_bytes
    rig = Rig(load(folder, cache_memory=66 * page))
    for start in (0, 1):
        rig.add(TEXT[start : start + 400], PARAMS)
    rig.step()
    assert len(rig.scheduler.running) == 2
