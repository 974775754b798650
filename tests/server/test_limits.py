"""What a request, or all of them together, can make the server hold."""

import http.client
import json
import select
import socket
import time

import pytest

from longstride.protocols import limits
from longstride.server.encoding import SLICE_BYTES, encode, encode_gradually, in_slices
from tests.server.harness import (
    CHAT,
    COMPLETIONS,
    MESSAGES,
    RESPONSES,
    TIMEOUT,
    Reply,
    Server,
    body_for,
    eventually,
    patched,
)
from tests.support.models import random_model

SCORE = {"echo": True, "logprobs": 20, "max_tokens": 0}
ENDLESS = {"prompt": "hi", "ignore_eos": True, "speculate": False}
LOOPS = """
{% if messages[0].content.startswith('loop') %}
{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}
{% endif %}{{ messages[0].content }}"""


def with_limits(**values):
    return patched("from longstride.protocols import limits", f"vars(limits).update({values})")


@pytest.fixture(scope="module")
def long(long_folder):
    with Server(long_folder, "--threads", "1", "--send-timeout", "1") as server:
        yield server


@pytest.fixture(scope="module")
def tight(model_folder):
    command = with_limits(
        REPLY_ENTRIES=4000, ALL_BODIES_BYTES=1 << 20, SILENCE_SECONDS=2, TRANSFER_SECONDS=4, IDLE_SECONDS=1
    )
    with Server(model_folder, "--threads", "1", command=command) as server:
        yield server


def connect(server):
    return socket.create_connection(("127.0.0.1", server.port), TIMEOUT)


def padded(size):
    return json.dumps(body_for(CHAT, "hi", 1)).encode().ljust(size)


def begin(server, body, sent):
    return server.open(CHAT, body[:sent], headers={"Content-Length": str(len(body))})


@pytest.mark.parametrize(
    ("route", "body"),
    [
        (COMPLETIONS, {"prompt": "a" * 4000, "n": 128, **SCORE}),
        (COMPLETIONS, {"prompt": ["a" * 1000] * 128, "stream": True, **SCORE}),
        (COMPLETIONS, {"prompt": "a" * 20_000, "n": 128, "echo": True}),
        (COMPLETIONS, {"prompt": "a", "logprobs": 20, "max_tokens": 200_000}),
        (COMPLETIONS, ENDLESS | {"logprobs": 20, "max_tokens": 200_000, "stream": True}),
        (CHAT, body_for(CHAT, "hi", 1000, n=128, logprobs=True, top_logprobs=20)),
        (CHAT, body_for(CHAT, "hi", None, ignore_eos=True, logprobs=True, top_logprobs=20)),
        (
            RESPONSES,
            body_for(RESPONSES, "hi", 200_000, top_logprobs=20, include=["message.output_text.logprobs"]),
        ),
    ],
)
def test_a_vast_reply_is_refused_before_any_of_it_is_made(long, route, body):
    before = long.metrics()["decode_steps_total"]
    reply = long.send(route, body)
    assert (reply.status, reply.json["error"]["code"]) == (400, "reply_too_large")
    assert f"the limit is {limits.REPLY_ENTRIES}" in reply.text
    assert long.wait_idle()["decode_steps_total"] == before


def test_many_copies_of_a_long_prompt_are_refused(long):
    error = long.send(COMPLETIONS, {"prompt": [65] * 100_000, "n": 128}).json["error"]
    assert (
        error["param"],
        f"is 12800000, but the limit is {limits.SAMPLED_PROMPT_TOKENS}" in error["message"],
    ) == (
        "n",
        True,
    )


@pytest.mark.parametrize(("prompts", "tokens", "logprobs"), [(64, 2048, 10), (32, 4096, 10), (64, 8192, 1)])
def test_lm_evals_batches_are_taken(long, prompts, tokens, logprobs):
    body = {"prompt": [[65] * tokens] * prompts, "echo": True, "logprobs": logprobs, "max_tokens": 1}
    connection = long.open(COMPLETIONS, body | {"stream": True})
    with connection.getresponse() as response:
        assert response.status == 200
    connection.close()
    long.wait_idle()


def test_large_replies_share_a_limit_that_spares_small_ones(long):
    large = ENDLESS | {"logprobs": 20, "max_tokens": 90_000}
    first = long.open(COMPLETIONS, large)
    long.wait_until(sequences_running=1)
    second = long.send(COMPLETIONS, large)
    assert (second.status, second.headers["retry-after"]) == (429, "1")
    assert long.post(COMPLETIONS, {"prompt": "hi", **SCORE})["choices"]
    first.close()
    long.wait_idle()
    third = long.open(COMPLETIONS, large)
    long.wait_until(sequences_running=1)
    third.close()
    long.wait_idle()


def test_an_answer_of_unknown_length_is_counted_as_it_comes(tight):
    body = body_for(CHAT, "hi", None, logprobs=True, top_logprobs=20, logit_bias={"65": 100})
    assert "has reached" in tight.send(CHAT, body).json["error"]["message"]
    assert tight.stream(CHAT, body)[-1]["error"]["code"] == "reply_too_large"


def test_a_large_reply_is_the_same_streamed_or_not(long):
    body = {"prompt": "abc " * 300, "n": 2, **SCORE}
    whole = [choice["logprobs"] for choice in long.post(COMPLETIONS, body)["choices"]]
    streamed = [c["logprobs"] for chunk in long.stream(COMPLETIONS, body) for c in chunk["choices"]]
    assert [logprobs for logprobs in streamed if logprobs] == whole
    assert len(whole[0]["top_logprobs"]) == 1200 and len(encode(whole)) > 2 * SLICE_BYTES


def test_json_in_parts_is_the_same_json():
    tokens = [{"token": "é", "bytes": [n], "top_logprobs": []} for n in range(9000)]
    value = {
        "choices": [{"index": 0, "logprobs": {"content": tokens}, "a": {}}, {"index": 1}],
        "b": [],
        "embeddings": [[n / 7 for n in range(384)]] * 20,
        "c": None,
    }
    parts = list(encode_gradually(value))
    assert b"".join(in_slices(parts)).decode() == encode(value)
    assert max(map(len, parts)) < len(encode(value)) / 20


def test_an_unread_reply_is_dropped(long):
    name = f"requests_total:{COMPLETIONS}:499"
    before = long.metrics().get(name, 0)
    connection = long.open(COMPLETIONS, {"prompt": "abc " * 50, "n": 64, **SCORE}, receive_buffer=4096)
    eventually(lambda: long.metrics().get(name, 0) > before)
    with pytest.raises(http.client.IncompleteRead):
        Reply.read(connection)


def test_stalled_uploads_give_way_to_live_ones(tight):
    body = padded(400_000)
    stalled = [begin(tight, body, 399_000) for _ in range(6)]
    eventually(lambda: len(select.select([each.sock for each in stalled], [], [], 0)[0]) >= 4)
    assert [tight.send(CHAT, padded(size)).status for size in (100, 400_000)] == [200, 200]
    assert sorted(Reply.read(each).status for each in stalled) == [408, 429, 429, 429, 429, 429]


def test_stored_history_counts_as_body(long_folder):
    with Server(long_folder, "--threads", "1", command=with_limits(ALL_BODIES_BYTES=100_000)) as server:
        stored = server.post(RESPONSES, body_for(RESPONSES, "hi", 100, store=True, logit_bias={"65": 100}))
        reference = {"type": "item_reference", "id": stored["output"][0]["id"]}
        assert server.send(RESPONSES, body_for(RESPONSES, [reference] * 2)).status == 200
        body = json.dumps(body_for(RESPONSES, [reference] * 800), separators=(",", ":")).encode()
        assert (len(body) < limits.SMALL_BODY_BYTES, server.send(RESPONSES, body).status) == (True, 429)


def test_a_slow_upload_survives_but_not_an_endless_one_nor_stalled_headers(tight):
    body, silent, partial = padded(1000), connect(tight), connect(tight)
    partial.sendall(b"POST /tokenize HTTP/1.1\r\nHo")
    slow, endless = begin(tight, body, 0), begin(tight, body, 0)
    for start in range(0, 1400, 200):
        slow.sock.sendall(body[start : start + 200])
        endless.sock.sendall(b" ")
        time.sleep(0.55)
    assert Reply.read(slow).status == 200
    assert "4 s in all" in Reply.read(endless).json["error"]["message"]
    with silent, partial:
        assert (silent.recv(1), partial.recv(1)) == (b"", b"")


def test_idle_connections_give_way_to_new_ones(model_folder):
    with Server(model_folder, "--threads", "1", command=with_limits(CONNECTIONS=8)) as server:
        idle = [connect(server) for _ in range(30)]
        eventually(lambda: len(select.select(idle, [], [], 0)[0]) == 22)
        assert server.post(CHAT, body_for(CHAT, "hi"))["choices"]
        for connection in idle:
            connection.close()


def test_a_looping_template_holds_up_neither_chats_nor_sigterm(tmp_path):
    folder = random_model(tmp_path, template=LOOPS)
    with Server(folder, "--threads", "1", "--drain-timeout", "0") as server:
        for route in (CHAT, MESSAGES, RESPONSES):
            reply = server.send(route, body_for(route, "loop"))
            assert (reply.status, "chat template passed its limit" in reply.text) == (400, True)
        # So many messages have the largest allowance, and each of these would take many seconds.
        messages = [{"role": role, "content": "loop" * 5} for role in ("user", "assistant") * 3000][:-1]
        looping = [server.open(CHAT, {"messages": messages}) for _ in range(3)]
        server.wait_until(queue_length=3)
        assert server.post(CHAT, body_for(CHAT, "hi"))["choices"]
        server.process.terminate()
        assert [Reply.read(connection).status for connection in looping] == [503] * 3
        assert server.process.wait(TIMEOUT) == 0
