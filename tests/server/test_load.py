"""Hang-ups, stalled readers, huge prompts and a full queue."""

import http.client
import select
import time
from itertools import islice

import anthropic
import openai
import pytest

from tests.server.harness import (
    CHAT,
    COMPLETIONS,
    MESSAGES,
    RESPONSES,
    ROUTES,
    STEPPED,
    Reply,
    Server,
    body_for,
    eventually,
    patched,
    streamed_text,
    text_of,
    user,
)

LONG_PROMPT = [65 + n % 23 for n in range(250_000)]
# Far more bytes than sockets buffer.
FLOOD = {"messages": user("hi"), "n": 8, "seed": 1, "ignore_eos": True, "logprobs": True, "top_logprobs": 20}


@pytest.fixture(scope="module")
def running(long_folder):
    with Server(long_folder, "--threads", "1", "--max-queue", "80") as process:
        yield process


@pytest.fixture
def long(running):
    yield running
    running.wait_idle()


def endless(route, **fields):
    return body_for(route, "hi", 250_000, ignore_eos=True, speculate=False, **fields)


def has_reply(connection):
    return bool(select.select([connection.sock], [], [], 0)[0])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", ROUTES)
def test_hanging_up_while_decoding(long, route, stream):
    before = long.metrics()
    connection = long.open(route, endless(route, stream=stream))
    eventually(lambda: long.metrics()["generated_tokens_total"] > before["generated_tokens_total"])
    connection.close()
    name = f"requests_total:{route}:499"
    assert long.wait_idle()[name] == before.get(name, 0) + 1


@pytest.mark.parametrize("stream", [False, True])
def test_hanging_up_while_queued(long, stream):
    batch = long.open(CHAT, endless(CHAT, n=64))
    long.wait_until(sequences_running=64)
    queued = long.open(CHAT, endless(CHAT, stream=stream, n=2))
    long.wait_until(sequences_waiting=1, sequences_running=65)  # its first sample has an express place
    queued.close()
    long.wait_until(sequences_waiting=0, sequences_running=64, queue_length=64)
    batch.close()


def test_a_short_request_is_answered_beside_a_full_batch(long):
    batch = long.open(CHAT, endless(CHAT, n=70))
    long.wait_until(sequences_running=64)
    assert long.post(CHAT, body_for(CHAT, "hi", 5, ignore_eos=True))["usage"]["completion_tokens"] == 5
    batch.close()


@pytest.mark.parametrize("stream", [False, True])
def test_a_long_prefill_stalls_nobody_and_can_be_cancelled(long, stream):
    before = long.metrics()["generated_tokens_total"]
    connection = long.open(COMPLETIONS, {"prompt": LONG_PROMPT, "stream": stream})
    long.wait_until(sequences_running=1)
    assert long.post(CHAT, body_for(CHAT, "hi", 20, ignore_eos=True))["usage"]["completion_tokens"] == 20
    connection.close()
    assert long.wait_idle()["generated_tokens_total"] == before + 20


def test_a_hang_up_costs_only_the_step_in_progress(long_folder):
    with Server(long_folder, "--threads", "1", command=patched(STEPPED)) as server:
        prefilling = (COMPLETIONS, {"prompt": LONG_PROMPT})
        begun = 0
        for route, body in [prefilling, *((route, endless(route)) for route in ROUTES)]:
            for stream in (False, True):
                decoding = server.open(route, body | {"stream": stream})
                server.allow(2)
                begun += 3
                eventually(lambda begun=begun: server.log.count("<step>") == begun)
                queued = server.open(CHAT, endless(CHAT, stream=stream))
                server.wait_until(queue_length=2)
                decoding.close()
                queued.close()
                server.wait_until(queue_length=0)
                server.allow(1)
                server.wait_idle()
                assert server.log.count("<step>") == begun


def test_a_silent_stream_is_kept_alive(model_folder):
    impatient = "from longstride.server import exchange; exchange._QUIET_SECONDS = 0.01"
    with Server(model_folder, "--threads", "1", command=patched(STEPPED, impatient)) as server:
        bodies = {route: body_for(route, "hi", seed=1) for route in ROUTES}
        streams = {r: server.open(r, body | {"stream": True}).getresponse() for r, body in bodies.items()}
        for route, stream in streams.items():  # events, since clients do not count comments
            sign = {MESSAGES: b"event: ping", RESPONSES: b"event: response.in_progress"}.get(route, b"data: ")
            signs = (line for line in iter(stream.readline, b"") if line.startswith(sign))
            assert len(list(islice(signs, 3))) == 3
        options = {"model": "any", "messages": user("hi"), "max_tokens": 8, "extra_body": {"seed": 1}}
        chunks = server.openai.chat.completions.create(stream=True, **options)
        with server.anthropic.messages.stream(**options) as events:
            time.sleep(0.1)  # for these two to be sent some as well
            server.allow(1000)
            wanted = text_of(CHAT, server.post(CHAT, bodies[CHAT]))
            assert events.get_final_text() == wanted
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == wanted
        for route, stream in streams.items():
            rest = Reply(stream.status, stream.headers, stream.read().decode())
            assert streamed_text(route, rest.chunks) == text_of(route, server.post(route, bodies[route]))


def test_hanging_up_in_the_middle_of_a_body(long):
    name = f"requests_total:{CHAT}:499"
    before = long.metrics().get(name, 0)
    long.open(CHAT, b'{"messages"', headers={"Content-Length": "100"}).close()
    assert eventually(lambda: long.metrics().get(name, 0) - before) == 1


def test_tokenising_a_huge_prompt_stalls_nobody(long):
    huge = long.open(CHAT, body_for(CHAT, "many words " * 370_000))
    long.wait_until(queue_length=1)
    assert long.stream(CHAT, body_for(CHAT, "hi"))[-1]["choices"][0]["finish_reason"]
    assert not has_reply(huge)
    assert "4070019 tokens" in Reply.read(huge).json["error"]["message"]


def test_a_full_queue_is_a_429(long):
    batch = long.open(CHAT, endless(CHAT, n=80))
    long.wait_until(queue_length=80)
    with pytest.raises(openai.RateLimitError, match="limit is 80") as caught:
        long.openai.completions.create(model="any", prompt="hi", stream=True)
    assert caught.value.response.headers["retry-after"] == "1"
    with pytest.raises(anthropic.RateLimitError, match="rate_limit_error"):
        long.anthropic.messages.create(model="any", messages=user("hi"), max_tokens=1)
    assert long.send("/health").status == 200
    batch.close()
    long.wait_idle()
    assert len(long.post(CHAT, body_for(CHAT, "hi", 1, n=100))["choices"]) == 100


def test_a_stalled_reader_is_paused_and_loses_nothing(long):
    body, before = FLOOD | {"max_tokens": 800}, long.metrics()["generated_tokens_total"]
    connection = long.open(CHAT, body | {"stream": True}, receive_buffer=4096)
    eventually(lambda: long.metrics()["generated_tokens_total"] > before)
    paused = long.wait_until(queue_length=8, sequences_running=0, sequences_waiting=0)
    time.sleep(0.2)
    assert long.metrics()["generated_tokens_total"] == paused["generated_tokens_total"] < before + 8 * 800

    logprobs = [[] for _ in range(8)]
    for [choice] in (chunk["choices"] for chunk in Reply.read(connection).chunks):
        logprobs[choice["index"]] += choice["logprobs"]["content"] if choice["logprobs"] else []
    assert logprobs == [choice["logprobs"]["content"] for choice in long.post(CHAT, body)["choices"]]


def test_a_reader_that_never_returns_is_dropped(long_folder):
    with Server(long_folder, "--threads", "1", "--send-timeout", "0.2") as server:
        connection = server.open(CHAT, FLOOD | {"stream": True}, receive_buffer=4096)
        eventually(lambda: server.metrics().get(f"requests_total:{CHAT}:499"))
        server.wait_idle()
        with pytest.raises(http.client.IncompleteRead):
            Reply.read(connection)
