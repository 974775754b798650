"""Several models in one process: who is loaded, who makes room, and what an unload gives back."""

import asyncio
import gc
import shutil
import threading
import weakref
from contextlib import AsyncExitStack, closing
from dataclasses import asdict

import numpy as np
import pytest

from longstride import LLM, SamplingParams, machine
from longstride.cache import PAGE_SLOTS
from longstride.errors import LongstrideError, OptionError, RequestError
from longstride.loading import budget
from longstride.loading.options import EngineOptions
from longstride.session import plan
from longstride.session.models import Models, Served, choose_to_unload
from longstride.session.query import Query, RawText
from tests.support.models import edit_tensors, random_model

ROOM_FOR_TWO = 600 << 20  # a tiny model's share is nearly all the 256 MB of working memory
PARAMS = SamplingParams(seed=1, max_tokens=40, ignore_eos=True)
PROMPT = "A prompt that is longer than one page, so that the disk cache has something to keep."


@pytest.fixture(scope="module", autouse=True)
def _frozen():
    """As in a server. Each unload's collection would otherwise walk all that the tests have imported."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(scope="module")
def names(tmp_path_factory):
    return [str(random_model(tmp_path_factory.mktemp("model"), seed=seed)) for seed in range(3)]


@pytest.fixture(scope="module")
def alone(names):
    """Each model's answer in a process that has no other."""

    def answer(name):
        with LLM(name, threads=1, drafters="none") as llm:
            return llm.complete(PROMPT, PARAMS)[0].token_ids

    return {name: answer(name) for name in names}


def serving(names, scenario, *, options=None, memory=ROOM_FOR_TWO, **settings):
    with closing(
        Models(EngineOptions(**{"threads": 1} | (options or {})), memory=memory, **settings)
    ) as models:
        models.open(names)
        asyncio.run(asyncio.wait_for(scenario(models), 60))


async def complete(session):
    async with session.generate(Query([RawText(PROMPT)], [PARAMS])) as (_, batches):
        return [piece async for pieces in batches for piece in pieces][-1].completion


async def ask(models, name, **options):
    async with models.use(name, "completion", **options) as lease:
        return (await complete(lease.session)).token_ids


async def until(condition):
    while not condition():
        await asyncio.sleep(0.002)


def statuses(models):
    return [model.status for model in models.served]


@pytest.fixture
def gate(monkeypatch):
    """Holds every load, after its room has been made, while it is clear."""
    gate, load = threading.Event(), plan.load_sized
    monkeypatch.setattr(plan, "load_sized", lambda *given, **more: gate.wait(60) and load(*given, **more))
    gate.set()
    return gate


def test_the_least_recently_used_makes_room_and_is_freed(names, alone):
    a, b, c = names

    async def scenario(models):
        assert statuses(models) == ["unloaded"] * 3
        for name in (a, b, a):
            assert await ask(models, name) == alone[name]
        program = weakref.ref(models.names[b].session.model.program)
        assert await ask(models, c) == alone[c]
        assert (statuses(models), program()) == (["loaded", "unloaded", "loaded"], None)
        assert await ask(models, b) == alone[b]
        assert [model.loads for model in models.served] == [1, 2, 1]
        assert [(await model.stats()).generated_tokens for model in models.served] == [80, 80, 40]

    gc.disable()  # so that only the unload can have freed it
    try:
        serving(names, scenario)
    finally:
        gc.enable()


def test_an_unload_leaves_no_thread_behind(names):
    def model_threads():
        return {thread for thread in threading.enumerate() if "loader" not in thread.name}

    async def scenario(models):
        before = model_threads()
        for name in names:
            await ask(models, name, keep_alive=0)
        await asyncio.wait_for(until(lambda: model_threads() <= before), 20)
        assert [model.loads for model in models.served] == [1, 1, 1]

    serving(names, scenario)


def test_a_load_holds_up_no_other_model_and_serves_all_who_wait(names, alone, gate):
    a, b, _ = names

    async def scenario(models):
        await ask(models, a)
        gate.clear()
        quitter, *patient = (asyncio.create_task(ask(models, b)) for _ in range(3))
        await until(lambda: models.names[b].reserved)
        quitter.cancel()
        assert (await ask(models, a), models.names[b].status) == (alone[a], "loading")
        gate.set()
        assert (await asyncio.gather(*patient), models.names[b].loads) == ([alone[b]] * 2, 1)

    serving(names, scenario)


@pytest.mark.parametrize("ending", ["the chosen", "the other", "the newcomer"])
def test_a_busy_model_finishes_its_requests_and_takes_no_more(names, alone, ending):
    a, b, c = names

    async def scenario(models):
        async with AsyncExitStack() as on_a, AsyncExitStack() as on_b:
            await on_a.enter_async_context(models.use(a))
            await on_b.enter_async_context(models.use(b))
            newcomer = asyncio.create_task(ask(models, c))
            await until(lambda: models.names[a].is_leaving)
            late = asyncio.create_task(ask(models, a))
            assert await ask(models, b) == alone[b]
            assert (statuses(models), late.done()) == (["loaded", "loaded", "loading"], False)
            if ending == "the newcomer":
                newcomer.cancel()
            else:
                await (on_a if ending == "the chosen" else on_b).aclose()
                assert await newcomer == alone[c]
            assert await late == alone[a]
        loads = {"the chosen": [2, 1, 1], "the other": [1, 1, 1], "the newcomer": [1, 1, 0]}
        assert [model.loads for model in models.served] == loads[ending]

    serving(names, scenario)


def test_a_small_model_stays_if_a_large_one_must_go_anyway():
    def loaded(name, size, used, busy=False):
        return Served(name, None, object(), size, last_used=used, users={object()} if busy else set())

    models = [
        loaded("busy", 90, 0, busy=True),
        loaded("small", 1, 1),
        loaded("old", 50, 2),
        loaded("new", 50, 3),
    ]
    chosen = {
        size: [model.name for model in choose_to_unload(models, size)] for size in (1, 50, 51, 100, 140)
    }
    assert chosen == {
        1: ["small"],
        50: ["old"],
        51: ["small", "old"],
        100: ["old", "new"],
        140: ["old", "busy"],
    }


def test_a_failed_load_harms_no_other_and_is_tried_again(names, alone, tmp_path):
    a, b, _ = names
    bad = shutil.copytree(names[2], tmp_path / "bad")

    async def fails(models, cause):
        with pytest.raises(LongstrideError, match=f"bad could not be loaded.*{cause}") as failure:
            await ask(models, str(bad))
        assert (failure.value.code, models.names[str(bad)].reserved) == ("model_load_failed", 0)

    async def scenario(models):
        await ask(models, a), await ask(models, b)
        shutil.rmtree(bad)
        await fails(models, "no folder")
        assert statuses(models) == ["loaded", "loaded", "unloaded"]
        edit_tensors(
            shutil.copytree(names[2], bad), lambda tensors: {k: v * np.nan for k, v in tensors.items()}
        )
        await fails(models, "damaged")
        assert [await ask(models, name) for name in (a, b)] == [alone[a], alone[b]]
        shutil.copytree(names[2], bad, dirs_exist_ok=True)
        assert await ask(models, str(bad)) == alone[names[2]]

    serving([a, b, str(bad)], scenario)


def test_a_tokenizer_is_built_again_only_if_its_files_have_changed(names, tmp_path):
    name = str(random_model(tmp_path))

    async def tokenizer(models):
        await until(lambda: not models.names[name].reserved)
        async with models.use(name, keep_alive=0) as lease:
            return lease.session.model.tokenizer

    async def scenario(models):
        first = await tokenizer(models)
        assert await tokenizer(models) is first
        random_model(tmp_path, template=None)
        assert (first.has_chat_template, (await tokenizer(models)).has_chat_template) == (True, False)

    serving([names[0], name], scenario)


def test_memory_that_other_programs_have_taken_is_noticed(names, monkeypatch):
    async def scenario(models):
        await ask(models, names[0])
        first = models.served[0]
        # Even with the first gone there would be no room, so it stays.
        monkeypatch.setattr(machine, "available_memory", lambda: -first.reserved)
        with pytest.raises(LongstrideError, match="Not enough memory"):
            await ask(models, names[1])
        assert first.status == "loaded"
        monkeypatch.setattr(machine, "available_memory", lambda: 0 if first.reserved else ROOM_FOR_TWO)
        await ask(models, names[1])
        assert statuses(models) == ["unloaded", "loaded", "unloaded"]

    serving(names, scenario)


def test_keep_alive_counts_only_idle_time(names):
    a, b, _ = names

    async def scenario(models):
        await ask(models, b, keep_alive=3600)
        async with models.use(a):
            await asyncio.sleep(0.05)
            assert models.names[a].status == "loaded"
        await until(lambda: not models.names[a].reserved)
        assert statuses(models) == ["unloaded", "loaded", "unloaded"]
        models.unload(b)
        await until(lambda: not models.names[b].reserved)

    serving(names, scenario, keep_alive=0.01)


def test_a_model_that_was_frozen_at_the_start_is_freed_too(names):
    async def scenario(models):
        [model] = models.served
        program = weakref.ref(model.session.model.program)
        gc.freeze()
        models.unload("any")
        await until(lambda: not model.reserved)
        assert program() is None

    serving(names[:1], scenario)


def test_one_disk_cache_outlives_unloads_and_keeps_models_apart(names, alone, tmp_path):
    async def scenario(models):
        cached = []
        for name in [*names, names[0]]:
            async with models.use(name) as lease:
                result = await complete(lease.session)
            assert result.token_ids == alone[name]
            cached.append(result.cached_tokens > 0)
        assert (cached, models.served[0].loads) == ([False, False, False, True], 2)

    serving(names, scenario, options={"disk_cache": tmp_path})


def test_a_draft_model_that_is_also_served_comes_and_goes_by_itself(names, alone):
    a, b, _ = names

    async def scenario(models):
        assert await asyncio.gather(ask(models, a), ask(models, b, keep_alive=0)) == [alone[a], alone[b]]
        await until(lambda: not models.names[b].reserved)
        assert (await ask(models, a), models.names[a].session.model.drafter) == (alone[a], b)

    serving([a, b], scenario, options={"draft": b, "threads": 2})


def test_closing_cuts_a_load_short(names, gate):
    async def scenario(models):
        gate.clear()
        request = asyncio.create_task(ask(models, names[0]))
        await until(lambda: models.served[0].reserved)
        threading.Timer(0.02, gate.set).start()
        models.close()
        with pytest.raises(LongstrideError, match="shutting down"):
            await request
        assert models.served[0].session is None

    serving(names, scenario)


def test_a_context_is_a_ceiling_and_a_capability_is_checked_before_a_load(names, tmp_path):
    short = str(random_model(tmp_path, template=None, max_position_embeddings=64))

    async def scenario(models):
        assert [model.card.context for model in models.served] == [256, 64]
        assert models.find(None, "chat").name == names[0]
        with pytest.raises(RequestError, match=f"cannot do chat. These can: {names[0]}"):
            models.find(short, "chat")

    serving([names[0], short], scenario, options={"context": 256})


def test_a_model_that_could_never_fit_is_refused_at_the_start(names):
    with pytest.raises(OptionError, match="Not enough memory"):
        serving(names, None, memory=100 << 20)


@pytest.mark.parametrize("window", [0, 1 << 20])
@pytest.mark.parametrize("positions", [2048, 1 << 20])
def test_sharing_cuts_the_cache_and_never_the_context(positions, window):
    sizes = budget.Footprint(
        weight_bytes=1 << 30,
        page_bytes=1 << 20,
        window_page_bytes=window,
        most_window_pages=24,
        state_bytes=1 << 24,
    )
    own = budget.fit(EngineOptions(), **asdict(sizes), max_positions=positions, available=16 << 30)
    shared = budget.among(own, sizes, 3)
    assert shared.context == own.context <= shared.pages * PAGE_SLOTS
    assert shared.states >= 1 and shared.window_pages >= 24
    assert sizes.total(shared) < sizes.total(own)
