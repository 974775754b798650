"""The interface between the HTTP layer and an engine, without HTTP."""

import asyncio
import pickle
from contextlib import aclosing

import pytest

from longstride import SamplingParams
from longstride.loading.options import EngineOptions
from longstride.server.backend import Chat, Finished, Query, RawText, Started, Text
from longstride.server.errors import ApiError
from longstride.server.local import LocalBackend, mailbox
from tests.server.harness import TIMEOUT, user


@pytest.fixture
def backend(model_folder):
    backend = LocalBackend(str(model_folder), EngineOptions(threads=1, drafters="none"))
    yield backend
    backend.close()


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, TIMEOUT))


async def collect(batches):
    return [event async for events in batches for event in events]


def test_all_that_crosses_it_can_be_pickled(backend):
    query = Query([Chat(user("hi")), RawText("a"), [1]], SamplingParams(max_tokens=3, logprobs=2))
    data = [query, run(collect(backend.generate(query))), run(backend.stats())]
    assert {type(event) for event in data[1]} == {Started, Text, Finished}
    assert pickle.loads(pickle.dumps(data)) == data

    with pytest.raises(ApiError) as caught:
        run(collect(backend.generate(Query([[1] * 513], SamplingParams()))))
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (str(copy), vars(copy)) == (str(caught.value), vars(caught.value))


def test_a_reader_that_lags_gets_one_piece(backend):
    async def read_late():
        query = Query([[1]], SamplingParams(max_tokens=50, ignore_eos=True), streamed=True)
        async with aclosing(backend.generate(query)) as batches:
            await anext(batches)
            while (await backend.stats()).generated_tokens < 50:
                await asyncio.sleep(0.01)
            await asyncio.to_thread(backend.close)  # the last step's pieces are now on their way
            return await collect(batches)

    assert [type(event) for event in run(read_late())] == [Text, Finished]


@pytest.mark.parametrize(("streamed", "interval", "wake_ups"), [(True, 0, 50), (True, 1e6, 2), (False, 0, 2)])
def test_a_step_wakes_the_loop_at_most_once_for_all_streams(
    backend, monkeypatch, streamed, interval, wake_ups
):
    monkeypatch.setattr(mailbox, "_MIN_INTERVAL", interval)
    monkeypatch.setattr(mailbox, "_UNSTREAMED_INTERVAL", 1e6)
    calls, deliver = [], mailbox._deliver
    monkeypatch.setattr(mailbox, "_deliver", lambda letters: calls.append(deliver(letters)))
    prompts = [[token] for token in range(8)]
    run(
        collect(
            backend.generate(Query(prompts, SamplingParams(max_tokens=50, ignore_eos=True), None, streamed))
        )
    )
    assert len(calls) == wake_ups
