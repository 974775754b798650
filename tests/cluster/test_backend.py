"""The front over real replicas, without Ray: losses, waiting, cancelling, slow readers and counts."""

import asyncio
import shutil
from contextlib import AsyncExitStack
from dataclasses import replace

import pytest

from longstride import OptionError, RequestError, SamplingParams
from longstride.cluster import dispatch, fleet, roster
from longstride.protocols.errors import ApiError
from longstride.session import delivery
from longstride.session.query import RawText
from tests.cluster.fleets import Fleet, loaded, on_calls, settled, stalled, told, until
from tests.support.models import random_model
from tests.support.queries import chat, events_of, pieces_of, query, run

SHORT = query([[1]], SamplingParams(max_tokens=20, ignore_eos=True, seed=1), streamed=True)
ENDLESS = replace(SHORT, params=[SamplingParams(ignore_eos=True, seed=1)])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return random_model(tmp_path_factory.mktemp("long"), max_position_embeddings=1 << 18)


@pytest.fixture
def replicas(folder):
    with loaded(folder, folder, drafters="none", cache_memory="128MB") as both:
        yield both


def answer(backend, asked=SHORT):
    return told(run(events_of(backend.generate(asked))))


def refusal(backend, asked=SHORT):
    with pytest.raises(ApiError) as caught:
        answer(backend, asked)
    return caught.value


def test_errors_keep_their_fields_and_are_not_tried_again(replicas):
    fleet = Fleet(replicas)
    backend = fleet.backend()
    with pytest.raises(RequestError) as caught:
        answer(backend, query([[1] * (backend.context + 1)], SamplingParams()))
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "prompt")
    assert fleet.asked == ["a"]
    with pytest.raises(RequestError, match="outside the vocabulary"):
        run(backend.detokenize([9999]))
    assert run(backend.detokenize(run(backend.tokenize(RawText("é"))))) == "é"


def test_a_replicas_own_failure_is_a_500(replicas, monkeypatch, caplog):
    monkeypatch.setattr(replicas[0].session, "start", lambda *_: 1 / 0)
    assert refusal(Fleet(replicas).backend()).status == 500
    assert "failed on replica a" in caplog.text


@pytest.mark.parametrize(("asked", "reports", "losses"), [(SHORT, 0, 3), (SHORT, 1, 3), (ENDLESS, 2, 8)])
def test_a_request_that_kills_replicas_is_given_up(replicas, asked, reports, losses):
    fleet = Fleet(replicas, dies=lambda name, results: len(results) == reports)
    error = refusal(fleet.backend(), asked)
    assert (error.status, len(fleet.asked)) == (500, losses)
    assert f"{losses} replicas were lost" in str(error)


def test_with_no_replica_a_request_waits_for_one_but_not_for_ever(replicas, monkeypatch):
    fleet = Fleet(replicas)
    backend, expected = fleet.backend(), answer(replicas[0].session)
    fleet.members.clear()
    with pytest.raises(ApiError, match="No replica"):
        backend.check_health()

    async def late():
        waiting = asyncio.create_task(events_of(backend.generate(SHORT)))
        await until(lambda: backend._relays)
        fleet.members["b"] = replicas[1]
        return await waiting

    assert told(run(late())) == expected
    backend.check_health()
    fleet.members.clear()
    monkeypatch.setattr(dispatch, "_WAIT_SECONDS", 0.05)
    monkeypatch.setattr(roster, "_PING_SECONDS", 0.01)
    assert refusal(backend).status == 503


def test_a_call_that_reaches_another_replica_is_no_loss(replicas):
    fleet = Fleet(replicas[1:])
    fleet.replicas = lambda: {replica.name: replica.description for replica in replicas}
    backend = fleet.backend()
    assert answer(backend) == answer(replicas[0].session)
    assert (fleet.asked, run(backend.stats()).failovers) == (["a", "b"], 0)


def test_a_silent_replica_is_left_until_it_answers_again(replicas, monkeypatch):
    async def scenario():
        async with AsyncExitStack() as stream:
            with stalled(replicas[0]), monkeypatch.context() as impatient:
                started, batches = await stream.enter_async_context(backend.generate(SHORT))
                await until(lambda: members.heartbeats > 1)  # busy is not silent
                impatient.setattr(roster, "SILENCE_SECONDS", 0.05)
                heard = members.heartbeats
                await until(lambda: members.heartbeats > heard or backend._dispatcher.failovers)
                members.silent.add("a")
                await until(lambda: backend._dispatcher.failovers)
            members.members["b"] = replicas[1]
            events = [started, *await pieces_of(batches)]
        await events_of(backend.generate(SHORT))
        assert (members.asked[-2:], (await backend.stats()).replicas) == (["b", "b"], 1)
        members.silent.clear()
        await settled(backend, replicas=2)
        return events

    monkeypatch.setattr(fleet, "HEARTBEAT_SECONDS", 0.01)
    members = Fleet(replicas[:1])
    backend = members.backend()
    assert told(run(scenario())) == answer(replicas[1].session)


def test_closing_a_stream_stops_its_engine_and_frees_its_share(replicas):
    async def scenario():
        async with AsyncExitStack() as streams:
            for n in (3, 1, 1):
                asked = replace(ENDLESS, params=[replace(ENDLESS.params[0], n=n)])
                await streams.enter_async_context(backend.generate(asked))
            await settled(backend, running=5)
        await settled(backend, running=0, waiting=0, pages_used=0)
        await events_of(backend.generate(SHORT))

    fleet = Fleet(replicas)
    backend = fleet.backend()
    run(scenario())
    assert fleet.asked == ["a", "b", "b", "a"]


def test_a_reader_that_stops_holds_a_bounded_backlog_and_loses_nothing(replicas, monkeypatch):
    async def scenario():
        async with backend.generate(asked) as (started, batches):
            await until(lambda: not backend._relays)
            assert (await settled(backend, running=0, waiting=0)).generated_tokens < 2000
            return [started, *await pieces_of(batches)]

    monkeypatch.setattr(delivery, "_MAX_UNREAD", 100)
    monkeypatch.setattr(delivery, "MIN_INTERVAL", 0)
    asked = replace(SHORT, params=[replace(SHORT.params[0], max_tokens=2000, logprobs=1)])
    fleet = Fleet(replicas)
    backend = fleet.backend()
    assert told(run(scenario())) == answer(replicas[1].session, asked)
    assert (len(fleet.asked) > 1, set(fleet.asked), run(backend.stats()).failovers) == (True, {"a"}, 0)


def test_shutting_down_fails_answers_with_a_503(replicas):
    async def scenario():
        async with backend.generate(ENDLESS) as (_, batches):
            await asyncio.to_thread(backend.close)
            with pytest.raises(ApiError, match="shutting down"):
                await pieces_of(batches)
        await settled(backend, running=0)

    backend = Fleet(replicas).backend()
    run(scenario())
    assert refusal(backend).status == 503


def test_counts_outlive_a_replica_that_was_never_scraped(replicas):
    fleet = Fleet(replicas)
    backend = fleet.backend()
    for _ in range(2):
        answer(backend)
    del fleet.members["a"]
    stats, alone = run(backend.stats()), run(replicas[1].session.stats())
    assert (stats.generated_tokens, stats.decode_steps, stats.replicas) == (40, 40, 1)
    assert (stats.pages_free, alone.generated_tokens) == (alone.pages_free, 20)


def test_second_turns_find_their_prefix(replicas):
    backend, params = Fleet(replicas).backend(), SamplingParams(max_tokens=1)
    system, texts = "Be brief. " * 30, [f"{n} " * 40 for n in range(5)]
    firsts = [run(events_of(backend.generate(query([chat(text, system=system)], params)))) for text in texts]
    for text, [started, *_] in reversed(list(zip(texts[1:], firsts[1:], strict=True))):
        longer = chat(text, "Yes.", "Why?", system=system)
        end = run(events_of(backend.generate(query([longer], params))))[-1]
        assert end.cached_tokens >= len(started.prompts[0])
    assert [run(replica.session.stats()).generated_tokens for replica in replicas] == [5, 4]


def test_a_replica_with_other_files_is_never_used(tiny_folder, tmp_path, caplog):
    place = shutil.copytree(tiny_folder, tmp_path / "model")
    with loaded(place, drafters="none") as [first]:
        random_model(place, seed=1)
        with loaded(place, place, drafters="none") as [_, other]:
            fleet = Fleet([first, other], on_calls(0, after=1))
            backend = fleet.backend()
            assert answer(backend) == answer(first.session) != answer(other.session)
    assert (fleet.asked, caplog.text.count("Replica b is not used")) == (["a", "a"], 1)
    del fleet.members["a"]
    with pytest.raises(ApiError, match="No replica"):
        backend.check_health()


@pytest.mark.parametrize("earlier", [{"weights": "q4"}, {"mmproj": "none"}])
def test_replicas_of_an_earlier_deployment_are_not_taken_for_the_first(tiny_folder, earlier):
    with loaded(tiny_folder, **earlier) as [old], loaded(tiny_folder, tiny_folder) as [_, new]:
        ours = roster.Roster(Fleet([old, new]), new.description.order)
        assert (ours.usable(), ours.description) == (["b"], new.description)


def test_a_context_cut_to_one_machines_memory_is_refused(tiny_folder):
    with pytest.raises(OptionError, match="set it with --context"), loaded(tiny_folder, cache_memory="32KB"):
        pass
    with loaded(tiny_folder, cache_memory="32KB", context=64) as [replica]:
        assert replica.description.context == 64
