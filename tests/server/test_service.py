"""What an operator relies on: the request log, and defaults from flags and variables."""

import logging
import os
import re
import shlex
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from longstride.errors import RequestError
from longstride.protocols.errors import ApiError
from longstride.server import log_output
from longstride.server.log import cause_of
from tests.server.harness import CHAT, COMPLETIONS, MESSAGES, ROUTES, Server, body_for, text_of, user

SECRET = "zebra"
# It quotes a message as it refuses it.
TEMPLATE = """{% for message in messages %}
{% if 'refuse' in message.content %}{{ raise_exception(message.content) }}{% endif %}
<{{ message.role }}>{{ message.content }}
{% endfor %}
"""


@pytest.fixture(scope="module")
def configured(model_folder, tmp_path_factory):
    template = tmp_path_factory.mktemp("template") / "chat.jinja"
    template.write_text(TEMPLATE, encoding="utf-16", newline="\r\n")  # as PowerShell saves it
    variables = {
        "TOP_K": "9",
        "SEED": "4",
        "MAX_TOKENS": "30",
        "STOP": '["e"]',
        "CHAT_TEMPLATE": str(template),
    }
    env = {f"LONGSTRIDE_{name}": value for name, value in variables.items()}
    with Server(
        model_folder, "--threads", "1", "--temperature", "0.5", "--log-level", "WARNING", env=env
    ) as running:
        yield running


def lines(server):
    found = re.findall(r"(\w+) (method=.*)", server.log)
    return [
        {"level": level} | dict(pair.split("=", 1) for pair in shlex.split(line)) for level, line in found
    ]


def logged(server, action):
    """What `action` returns, and the lines that it adds. Requests for a marker fence them in."""

    def mark():
        route = f"/{os.urandom(8).hex()}"
        server.send(route)
        server.wait_for(f"route={route} .*\n")
        return len(lines(server))

    start, result = mark(), action()
    end = mark() - 1
    return result, lines(server)[start:end]


@pytest.mark.parametrize("route", [*ROUTES, "/api/chat"])
@pytest.mark.parametrize("stream", [False, True])
def test_a_request_has_one_line_with_its_counts(server, model_folder, route, stream):
    body = body_for(route, SECRET * 20, 6, ignore_eos=True, cache_salt=f"{route}{stream}", stream=stream)
    _, (first, second) = logged(server, lambda: [server.send(f"{route}?q={SECRET}", body) for _ in range(2)])
    prompt = body if route == COMPLETIONS else {"messages": user(SECRET * 20)}
    length = server.post("/tokenize", prompt)["count"]
    for line, cached in ((first, 0), (second, length - 1)):
        assert 0 <= float(line.pop("first_token")[:-1]) <= float(line.pop("total")[:-1])
        assert line == {
            **{
                "level": "INFO",
                "method": "POST",
                "route": route,
                "status": "200",
                "model": str(model_folder),
            },
            **{"prompt_tokens": str(length), "cached_tokens": str(cached), "tokens": "6"},
        }
    assert SECRET not in server.log


@pytest.mark.parametrize(
    ("path", "body", "options", "status", "cause"),
    [
        (CHAT, body_for(CHAT, "x" * 600), {}, "400", "but the context holds 512"),
        (MESSAGES, body_for(MESSAGES, "x", top_p=7), {}, "400", "top_p must be a number from 0 to 1, not 7"),
        (COMPLETIONS, {"prompt": [[1], [10**6]]}, {}, "400", "Prompt 1: Token id 1000000"),
        (CHAT, b"{", {}, "400", "The body is not valid JSON"),
        (CHAT, b"", {"headers": {"Content-Length": str(1 << 30)}}, "413", "over the limit"),
        ("/v1/models", None, {"headers": {"Origin": "http://app.test"}}, "403", "'http://app.test' may not"),
        ("/v1/models/other", None, {}, "404", "no such model"),
        (CHAT, None, {}, "405", "no route GET"),
    ],
)
def test_a_refusal_has_its_cause(server, path, body, options, status, cause):
    _, [line] = logged(server, lambda: server.send(path, body, **options))
    assert (line["level"], line["status"]) == ("WARNING", status)
    assert cause in line["cause"]


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ("ollama:owl:1b has no chat template.", "ollama:owl:1b has no chat template."),
        ("The model's limit is the server's.", "The model's limit is the server's."),
        ("The model's role is 'sly', not \"it's\".", "The model's role is (omitted)."),
        ("The model's template refused:\nsly", "The model's template refused (rest omitted)"),
    ],
)
def test_a_cause_loses_only_what_it_quotes(message, cause):
    assert cause_of(ApiError.wrapping(RequestError(message))) == cause


def test_a_client_that_hangs_up_is_logged_and_polls_are_not(server):
    def hang_up():
        server.open(CHAT, b"{", headers={"Content-Length": "9"}).close()
        server.wait_for("status=499 total")
        server.send("/health")
        server.send("/page/main.js")
        server.metrics()

    before = server.log.count("status=499")
    logged(server, hang_up)
    server.wait_for(f"(?s)(status=499.*){{{before + 1}}}")
    assert not re.search(r"route=/(health|metrics|page/main\.js) status=200", server.log)


@pytest.mark.parametrize(
    "text", [SECRET, f'it\'s {SECRET}: "{SECRET}" {{{SECRET}}}\n{SECRET}', f"{SECRET} " * 40]
)
def test_no_refusal_logs_what_it_quotes(configured, text):
    tool = {"type": "function", "function": {"name": text}}
    bodies = [
        {"messages": text},
        {"messages": [text]},
        {"messages": [[text, 1]]},
        {"messages": [{"role": text, "content": text}]},
        {"messages": [{"role": "user", "content": {text: text}}]},
        {"messages": user(f"{text} refuse")},
        *(body_for(CHAT, "hi", **fields) for fields in (
            {"regex": f"({text}"},
            {"grammar": text},
            {"json_schema": {"properties": {text: {"type": text}}}},
            {"json_schema": text},
            {"logit_bias": {text: 1}},
            {"logit_bias": {text: text}},
            {"tools": [tool, {"function": {"name": text, "description": "other"}}]},
            {"tool_choice": tool},
            {"prediction": [text]},
            {"stop": [text, 1]},
        )),
    ]  # fmt: skip
    replies, found = logged(configured, lambda: [configured.send(CHAT, body) for body in bodies])
    assert [line["status"] for line in found] == ["400"] * len(bodies)
    assert sum(SECRET in reply.text for reply in replies) > 10
    assert SECRET not in configured.log


def test_nothing_in_the_log_acts_on_a_terminal_or_forges_a_line(server):
    _, [line] = logged(server, lambda: server.send("/%1b[2J%0aINFO%20method=%c2%9b%e2%80%ae" + "x" * 999))
    assert line["status"] == "404"
    assert all(text.isascii() and text.isprintable() and len(text) < 400 for text in line.values())
    record = logging.makeLogRecord({"msg": "a\x1b[2J\rb\u202e\nc"})
    assert log_output._Printable().format(record) == "a\\x1b[2J\\rb\\u202e\nc"


def test_a_log_that_nobody_reads_holds_up_no_request(monkeypatch):
    monkeypatch.setattr(log_output, "_BACKLOG", 3)
    stuck, written, output = threading.Event(), [], logging.Handler()
    output.emit = lambda record: (stuck.wait(), written.append(record.msg))
    behind = log_output._Behind(output)
    for number in range(50):
        behind.handle(logging.makeLogRecord({"msg": number}))
    assert written == []
    stuck.set()
    behind.finish()
    assert written[:3] == [0, 1, 2]


def test_flags_and_variables_fill_in_what_a_request_leaves_out(configured, server):
    prompt = configured.post("/tokenize", {"messages": user("Hi")})["tokens"]
    assert bytes(prompt) == b"<user>Hi\n"
    defaults = {"temperature": 0.5, "top_k": 9, "seed": 4, "max_tokens": 30, "stop": "e"}
    for own in ({}, {"temperature": 1.5, "top_k": 0, "stop": "q"}, {"min_tokens": 40}):
        reply, found = logged(
            configured, lambda own=own: configured.post(CHAT, {"messages": user("Hi"), **own})
        )
        expected = defaults | own | ({"max_tokens": 40} if "min_tokens" in own else {})
        assert text_of(CHAT, reply) == text_of(
            COMPLETIONS, server.post(COMPLETIONS, {"prompt": prompt, **expected})
        )
        assert found == []  # at this level


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")
def test_the_systemd_unit_is_valid(tmp_path):
    unit = Path("examples/longstride.service").read_text()
    # It also checks that the program exists.
    (tmp_path / "longstride.service").write_text(
        unit.replace("/opt/longstride/bin/longstride", sys.executable)
    )
    result = subprocess.run(
        ["systemd-analyze", "verify", tmp_path / "longstride.service"], capture_output=True
    )
    assert (result.returncode, result.stdout + result.stderr) == (0, b"")
