"""Starting, stopping, and who may call."""

import errno
import json
import re
import shlex
import signal
import socket
import subprocess

import anthropic
import openai
import pytest

from tests.server.harness import (
    CHAT,
    COMMAND,
    MESSAGES,
    RESPONSES,
    STEPPED,
    TIMEOUT,
    Reply,
    Server,
    body_for,
    eventually,
    patched,
    user,
)

# Loading is held until standard input has a line.
HELD = """
from longstride.session import plan
load = plan.load_sized
plan.load_sized = lambda *arguments, **options: (input(), load(*arguments, **options))[1]
"""


def serve(*arguments):
    return subprocess.run([*COMMAND, "serve", *arguments], capture_output=True, text=True, timeout=TIMEOUT)


def test_a_port_in_use_is_one_line_before_the_model_is_looked_for(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = serve(str(tmp_path / "missing"), "--port", str(port))
    [line] = result.stderr.splitlines()
    assert (result.returncode, f"127.0.0.1:{port}: Address already in use" in line) == (1, True)


def test_a_missing_model_stops_the_server(tmp_path):
    result = serve(str(tmp_path / "missing"), "--port", "0")
    _, line = result.stderr.splitlines()
    assert (result.returncode, "missing" in line) == (1, True)


@pytest.mark.parametrize(("flag", "value"), [("--api-key", ""), ("--port", "65536"), ("--max-queue", "0")])
def test_a_bad_option_is_one_line(model_folder, flag, value):
    result = serve(str(model_folder), "--port", "0", flag, value)
    assert (result.returncode, len(result.stderr.splitlines())) == (2, 1)


def test_health_is_200_only_when_ready(model_folder):
    with Server(model_folder, command=patched(HELD), wait=False) as server:
        for reply in (server.send("/health"), server.send(CHAT, body_for(CHAT, "hi"))):
            assert (reply.status, reply.headers["retry-after"]) == (503, "1")
        server.process.stdin.write(b"\n")
        server.process.stdin.flush()
        server.wait_for("Ready")
        assert server.send("/health").status == 200


def test_the_printed_request_works(server):
    _, url, *_, body = shlex.split(re.search(r"curl .*?}'", server.log, re.DOTALL)[0])
    assert server.post(url.removeprefix(server.url), json.loads(body))["choices"]


def test_sigterm_finishes_answers_and_takes_no_more(model_folder):
    def is_refused():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", server.port)) == errno.ECONNREFUSED

    with Server(model_folder, "--threads", "1", "--drain-timeout", "600", command=patched(STEPPED)) as server:
        connection = server.open(CHAT, body_for(CHAT, "hi", 50, ignore_eos=True))
        server.wait_for("<step>")
        server.process.terminate()
        eventually(is_refused)
        server.allow(1000)
        assert Reply.read(connection).json["usage"]["completion_tokens"] == 50
        assert server.process.wait(TIMEOUT) == 0
        assert server.remarks.replace("<step>", "").splitlines()[-1].startswith("Stopping.")


@pytest.mark.parametrize(
    ("deadline", "signals", "code"),
    [("0.3", [signal.SIGTERM], 0), ("600", [signal.SIGTERM] * 2, 0), ("600", [signal.SIGINT], 130)],
)
def test_answers_that_outlast_the_drain_get_an_error(long_folder, deadline, signals, code):
    with Server(long_folder, "--threads", "1", "--drain-timeout", deadline) as server:
        whole, messages, responses = (
            server.open(route, body_for(route, "hi", 250_000, ignore_eos=True, stream=route != CHAT))
            for route in (CHAT, MESSAGES, RESPONSES)
        )
        server.wait_until(sequences_running=3)
        server.process.send_signal(signals[0])
        for again in signals[1:]:
            server.wait_for("Stopping")
            server.process.send_signal(again)
        assert Reply.read(whole).status == 503
        assert Reply.read(messages).chunks[-1]["error"]["type"] == "overloaded_error"
        assert (
            Reply.read(responses).chunks[-1]["response"]["error"]["message"] == "The server is shutting down."
        )
        assert server.process.wait(TIMEOUT) == code


def test_a_stuck_client_does_not_outlast_the_drain(model_folder):
    with Server(model_folder, "--drain-timeout", "0") as server:
        stuck = server.open(CHAT, b"{", headers={"Content-Length": "100"})
        server.send("/health")
        server.process.terminate()
        assert server.process.wait(TIMEOUT) == 0
        assert server.remarks.splitlines()[-1].startswith("Stopping.")
        stuck.close()


@pytest.fixture(scope="module")
def guarded(model_folder):
    flags = ("--cors-origin", "http://app.test", "--no-page")
    with Server(model_folder, *flags, env={"LONGSTRIDE_API_KEY": "sesame"}) as server:
        yield server


def test_each_client_needs_the_key(guarded):
    request = {"model": "any", "messages": user("hi"), "max_tokens": 1}
    assert guarded.openai.with_options(api_key="sesame").chat.completions.create(**request).choices
    assert guarded.anthropic.with_options(api_key="sesame").messages.create(**request).content
    with pytest.raises(openai.AuthenticationError, match="missing or wrong"):
        guarded.openai.chat.completions.create(**request)
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        guarded.anthropic.messages.create(**request)


def test_only_health_is_open(guarded):
    assert guarded.send("/health").status == 200
    for path in ("/v1/models", "/metrics", "/tokenize", "/nothing", "/", "/page/main.js"):
        assert guarded.send(path).status == 401
    for value in ("", "Bearer", "Bearer sesam", "Bearer sesame1", "Basic sesame", "Bearer é"):
        assert guarded.send("/metrics", headers={"Authorization": value}).status == 401
    assert guarded.send("/metrics", headers={"Authorization": "bearer sesame"}).status == 200


def test_cors_is_off_unless_asked_for(server, guarded):
    def allowed(target, origin):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        return target.send(CHAT, method="OPTIONS", headers=headers).headers["access-control-allow-origin"]

    assert allowed(server, "http://app.test") is None
    assert allowed(guarded, "http://other.test") is None
    assert allowed(guarded, "http://app.test") == "http://app.test"


def test_an_allowed_page_may_delete_a_stored_response(guarded):
    headers = {"Origin": "http://app.test", "Access-Control-Request-Method": "DELETE"}
    assert guarded.send("/v1/responses/resp_1", method="OPTIONS", headers=headers).status == 200


def test_neither_prompts_nor_the_key_are_logged(guarded):
    for fields, status in (({}, 200), ({"n": 0}, 400)):
        body = body_for(CHAT, "my diary", **fields)
        assert guarded.send(CHAT, body, headers={"x-api-key": "sesame"}).status == status
    guarded.wait_for("cause=.n should be")
    assert "diary" not in guarded.log
    assert "sesame" not in guarded.log
