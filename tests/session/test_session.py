"""A session, as the server and the replicas use it."""

import asyncio
import pickle
from contextlib import closing

import pytest

from longstride import RequestError, SamplingParams
from longstride.loading.options import EngineOptions
from longstride.session import delivery
from longstride.session.events import Piece, Started
from longstride.session.query import RawText
from longstride.session.session import Session
from tests.support.queries import chat, events_of, pieces_of, query, run

FIFTY = SamplingParams(max_tokens=50, ignore_eos=True)


@pytest.fixture
def session(tiny_folder):
    with closing(Session(tiny_folder, EngineOptions(threads=1, drafters="none"))) as session:
        yield session


def test_all_that_crosses_it_can_be_pickled(session):
    asked = query([chat("hi"), RawText("a"), [1]], SamplingParams(max_tokens=3, logprobs=2))
    data = [asked, run(events_of(session.generate(asked))), run(session.stats())]
    assert {type(event) for event in data[1]} == {Started, Piece}
    assert pickle.loads(pickle.dumps(data)) == data

    for bad in (query([[1], [1] * 513], FIFTY), query([[1]], SamplingParams(regex="("))):
        with pytest.raises(RequestError) as caught:
            session.start(bad)
        copy = pickle.loads(pickle.dumps(caught.value))
        assert (str(copy), vars(copy)) == (str(caught.value), vars(caught.value))


def test_a_reader_that_lags_gets_one_piece(session):
    async def read_late():
        async with session.generate(query([[1]], FIFTY, streamed=True)) as (_, batches):
            [first] = await anext(batches)
            while (await session.stats()).generated_tokens < 50:
                await asyncio.sleep(0.01)
            await asyncio.to_thread(session.close)  # the last step's pieces are now on their way
            return [first, *await pieces_of(batches)]

    pieces = run(read_late())
    assert len(pieces) <= 2
    assert "".join(piece.text for piece in pieces) == pieces[-1].completion.text


@pytest.mark.parametrize(("streamed", "interval", "wake_ups"), [(True, 0, 50), (True, 1e6, 2), (False, 0, 2)])
def test_a_step_wakes_the_loop_at_most_once_for_all_streams(
    session, monkeypatch, streamed, interval, wake_ups
):
    monkeypatch.setattr(delivery, "MIN_INTERVAL", interval)
    monkeypatch.setattr(delivery, "UNSTREAMED_INTERVAL", 1e6)
    calls, deliver = [], delivery._deliver
    monkeypatch.setattr(delivery, "_deliver", lambda events: calls.append(deliver(events)))
    run(events_of(session.generate(query([[token] for token in range(8)], FIFTY, streamed=streamed))))
    assert len(calls) == wake_ups
