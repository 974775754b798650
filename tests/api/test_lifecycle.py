"""Threads, cancellation, closing and failure."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from longstride import LLM, GenerationError, LongstrideError, SamplingParams
from longstride.graph import Program
from tests.support.engine import CheckEverything
from tests.support.models import chain, scripted_model

ENDLESS = SamplingParams(speculate=False)
PATIENCE = 60  # seconds; only a deadlock takes this long


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """After "a" it loops until a very long context is full; after "x" it fails; after "1" it ends."""
    table = chain(*"aba") | chain(*"xyz!") | chain(*"1234")
    return scripted_model(
        tmp_path_factory.mktemp("model"), table, poison=["!"], max_position_embeddings=1 << 17
    )


def engine_threads():
    return {thread for thread in threading.enumerate() if thread.name == "longstride-engine"}


def assert_idle(llm):
    """Sends a request behind whatever was cancelled, then stops the engine so that its state can be read."""
    assert llm.complete("1")[0].text == "234"
    engine = llm._session.engine
    running = [sequence for sequence in list(engine.scheduler.running) if not sequence.ended]
    llm.close()
    assert not running
    assert engine.pool.free + engine.pool.cached == engine.pool.size


def test_calls_from_many_threads_get_their_own_answers(llm):
    def call(index):
        prompt, params = "ab" * (index + 1), SamplingParams(max_tokens=20, seed=index, logprobs=1)
        if index % 3:
            return llm.complete(prompt, params)[0].logprobs
        return [entry for piece in llm.stream(prompt, params) for entry in piece.logprobs]

    with ThreadPoolExecutor(16) as pool:
        together = list(pool.map(call, range(48), timeout=PATIENCE))
    assert together == [call(index) for index in range(48)]


@pytest.mark.parametrize("how", ["close", "drop"])
def test_leaving_a_stream_cancels_all_its_samples(folder, how):
    with LLM(folder) as llm:
        stream = llm.stream("a", SamplingParams(n=3))
        assert next(stream).text == "b"
        if how == "close":
            stream.close()
        del stream
        assert_idle(llm)


def test_a_stream_that_is_never_read_starts_nothing(folder):
    with LLM(folder) as llm:
        stream = llm.stream("a", ENDLESS)
        assert_idle(llm)
        with pytest.raises(LongstrideError, match="closed"):
            next(stream)


def test_closing_fails_the_calls_in_progress(folder):
    started = threading.Event()
    with ThreadPoolExecutor(1) as pool, LLM(folder, drafters=[lambda _: started.set() or []]) as llm:
        stream = llm.stream("a", ENDLESS)
        next(stream)
        call = pool.submit(llm.complete, ["a"] * 100)
        assert started.wait(PATIENCE)
        llm.close()
        with pytest.raises(GenerationError, match="closed"):
            call.result(PATIENCE)
        with pytest.raises(GenerationError, match="closed"):
            list(stream)


def test_a_closed_llm_says_so_and_may_be_closed_again(folder):
    before = engine_threads()
    with LLM(folder) as llm:
        llm.close()
    assert engine_threads() <= before
    for call in (llm.complete, llm.stream, lambda text: llm.chat([{"role": "user", "content": text}])):
        with pytest.raises(LongstrideError, match="This LLM is closed"):
            call("1")


def test_a_forgotten_llm_stops_its_thread_but_not_before_its_stream_ends(folder):
    before = engine_threads()
    stream = LLM(folder).stream("1")
    gc.collect(0)
    assert "".join(map(str, stream)) == "234"
    del stream
    assert engine_threads() <= before


def test_a_failing_request_leaves_the_others_running(folder):
    with LLM(folder) as llm:
        bystander = llm.stream("a", SamplingParams(max_tokens=400))
        first = next(bystander)
        with pytest.raises(GenerationError, match=r"^Result 1: .*NaN or infinite") as caught:
            llm.complete(["1", "x", "a"], SamplingParams(max_tokens=30))
        assert [result and result.text for result in caught.value.results] == ["234", None, "ba" * 15]
        assert first.text + "".join(map(str, bystander)) == "ba" * 200
        assert_idle(llm)


@pytest.mark.parametrize("guess", ["", "z!a"], ids=["plain", "guessed"])
def test_a_stream_gives_what_came_before_its_failure(folder, monkeypatch, guess):
    monkeypatch.setattr("longstride.loading.load.Planner", CheckEverything)
    texts = []
    with LLM(folder, drafters=[lambda _: list(guess.encode())]) as llm:
        with pytest.raises(GenerationError, match="NaN or infinite"):
            texts.extend(piece.text for piece in llm.stream("x"))
        assert_idle(llm)
    assert "".join(texts) == "yz!"


def test_scoring_a_prompt_with_bad_logits_fails(folder):
    with LLM(folder) as llm:
        assert llm.complete("!1")[0].text == "234"
        with pytest.raises(GenerationError, match="NaN or infinite"):
            llm.complete("!1", SamplingParams(prompt_logprobs=0))
        assert_idle(llm)


def test_the_engine_outlives_a_pass_that_runs_out_of_memory(folder, monkeypatch):
    def refuse(*_):
        raise MemoryError

    with LLM(folder) as llm:
        with monkeypatch.context() as patch:
            patch.setattr(Program, "run", refuse)
            with pytest.raises(GenerationError, match="ran out of memory"):
                llm.complete("1")
        assert_idle(llm)
