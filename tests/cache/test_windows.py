"""Sliding-window layers keep only what is near a sequence's end, and that changes no answer."""

import random

import pytest

from longstride import LLM, SamplingParams
from longstride.cache import PAGE_SLOTS, pages_for
from longstride.engine import budget
from longstride.engine.options import EngineOptions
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


def test_a_draft_model_with_windows_is_always_right_about_itself(model, monkeypatch):
    params = SamplingParams(max_tokens=100, temperature=0, ignore_eos=True)
    answer = plain(model, TEXT[:500], params)
    drafter, _ = model_drafter(model, monkeypatch)
    drafter.pool.windows.size = model.draft.program.most_window_pages
    rig = Rig(model, drafter)
    sequence, roots = rig.add(TEXT[:500], params), {}
    contenders = sequence.picker.contenders

    def recording(logits, row, position, count):
        if position == len(sequence.tokens):
            roots[position - 500] = logits.array()[row].tobytes()
        return contenders(logits, row, position, count)

    sequence.picker.contenders = recording
    rig.finish()
    assert len(roots) > 5 and roots == {place: answer.logits[place] for place in roots}


def test_a_context_fits_a_cache_that_could_not_hold_all_its_layers(folder):
    with LLM(folder, threads=1) as llm:
        (expected,) = llm.complete(TEXT, PARAMS)
        page = llm._engine.model.program.page_bytes  # and as much again for the sliding layer
    with LLM(folder, threads=1, context=2048, cache_memory=(pages_for(2048) + 12) * page) as llm:
        assert llm.complete(TEXT, PARAMS)[0].logprobs == expected.logprobs


def test_the_budget_never_overspends_and_one_sequence_always_fits():
    rng = random.Random(0)
    for _ in range(2000):
        page, window, most = rng.randint(1, 50), rng.randint(1, 500), rng.randint(1, 40)
        memory = rng.randint(page + window, 60_000)
        fitted = budget.fit(
            EngineOptions(cache_memory=memory),
            weight_bytes=0,
            page_bytes=page,
            window_page_bytes=window,
            most_window_pages=most,
            max_positions=1 << 14,
            available=1 << 40,
        )
        assert fitted.pages * page + fitted.window_pages * window <= memory
        assert fitted.window_pages >= min(most, fitted.pages) and fitted.context <= fitted.pages * PAGE_SLOTS
