"""How memory is shared between pages and recurrent states."""

import random

import pytest

from longstride import LLM, OptionError, SamplingParams
from longstride.cache import PAGE_SLOTS, pages_for
from longstride.loading import budget
from longstride.loading.options import EngineOptions
from tests.support.hybrids import QWEN35
from tests.support.models import random_model

MB = 1 << 20


def fit(left, page=MB, state=20 * MB, **options):
    return budget.fit(
        EngineOptions(**options),
        weight_bytes=1000,
        page_bytes=page,
        state_bytes=state,
        max_positions=1 << 15,
        available=1000 + budget._WORKING_BYTES + left,
    )


@pytest.mark.parametrize(
    ("left", "options", "states"),
    [
        (1600 * MB, {}, 10),
        (1 << 40, {}, 96),
        (21 * MB, {}, 1),
        (1600 * MB, {"cache_memory": 300 * MB}, 5),
        (1600 * MB, {"cache_memory": 300 * MB, "context": 250 * PAGE_SLOTS}, 2),
        (1600 * MB, {"state": 0}, 0),
    ],
)
def test_states_get_their_share_after_a_context_that_is_asked_for(left, options, states):
    assert fit(left, **options).states == states


def test_whatever_has_room_for_one_state_and_its_context_fits_and_nothing_else_does():
    rng = random.Random(0)
    for _ in range(3000):
        left, page, state = (int(2 ** rng.uniform(low, low + 12)) for low in (14, 8, 8))
        memory, context = rng.choice([None, rng.randint(1, left)]), rng.choice([None, rng.randint(2, 900)])
        room = memory or left
        if room < state + pages_for(context or 1) * page:
            with pytest.raises(OptionError, match="needs"):
                fit(left, page, state, cache_memory=memory, context=context)
            continue
        fitted = fit(left, page, state, cache_memory=memory, context=context)
        assert fitted.states >= 1 and fitted.pages * page + fitted.states * state <= room
        assert (context or fitted.context) == fitted.context <= fitted.pages * PAGE_SLOTS


def test_a_batch_gets_the_same_answers_from_a_cache_with_one_state(tmp_path):
    folder, results = random_model(tmp_path, **QWEN35), []
    params = SamplingParams(max_tokens=12, seed=0, n=2, logprobs=0)
    for memory, states in (("100KB", 1), (None, 96)):
        with LLM(folder, threads=1, cache_memory=memory) as llm:
            assert llm._session.model.program.states == states
            results.append([done.logprobs for done in llm.complete(["one", "two", "three"], params)])
    assert results[0] == results[1]
