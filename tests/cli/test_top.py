"""`longstride top`, through Textual's pilot, against real servers and against things that are not ours."""

import asyncio
import inspect
import re
import signal
import socket
import time

import pytest

from longstride import OptionError
from longstride.cli.dashboard.app import Dashboard
from longstride.cli.dashboard.history import History, Point
from longstride.cli.dashboard.panels import columns
from longstride.cli.dashboard.source import Reading, Source
from longstride.cli.serve import serve
from longstride.cli.top import top
from tests.cli.screen import Screen
from tests.server.harness import COMPLETIONS, FIXED_COSTS, STEPPED, TIMEOUT, Reply, Server, patched
from tests.support.models import chain, scripted_model

KEY = {"x-api-key": "sesame"}
LOOP = {"prompt": "red blue red blue red ", "max_tokens": 60}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return scripted_model(tmp_path_factory.mktemp("model"), chain("red ", "blue ", "red "))


def shown(app):
    return "\n".join(strip.text for strip in app.screen._compositor.render_strips())


async def until(app, pattern):
    deadline = time.monotonic() + TIMEOUT
    while not (found := re.search(pattern, text := shown(app))):
        assert time.monotonic() < deadline and app.is_running, text
        await asyncio.sleep(0.02)
    return found


def watch(source, scenario):
    async def run():
        app = Dashboard(source, interval=0.1)
        async with app.run_test(size=(80, 24)) as pilot:
            await scenario(app, pilot)
            await pilot.press("q")
        assert app.return_code == 0

    asyncio.run(run())


def test_it_follows_a_server_through_its_start_its_work_and_a_restart(folder):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    flags = "--port", str(port), "--threads", "1", "--api-key", "sesame"

    async def scenario(app, pilot):
        await until(app, "no server is listening")
        with Server(folder, *flags, command=patched(FIXED_COSTS, STEPPED)) as server:
            await until(app, r"active +0 ")
            request = server.open(COMPLETIONS, LOOP | {"n": 2}, headers=KEY)
            server.allow(1)
            await until(app, r"(?s)active +[12] .*2 of 256 places.* [<1-9]\d*% in use")
            server.allow(1000)
            steps = Reply.read(request).json["speculation"]["steps"]
            assert server.send(COMPLETIONS, {"max_tokens": -1}, headers=KEY).status == 400
            await until(app, rf"(?s)Tokens per step {120 / steps:.2f}.*ended +2 \(1 failed\)")
            adds = re.findall(r"(?:lookup|prediction|recycle|grammar) +[■·a-z ]+ \+([\d.]+)", shown(app))
            assert re.search(r"(?s)lookup +■.*prediction no input", shown(app))
            assert len(adds) == 4
            assert 1 + sum(map(float, adds)) == pytest.approx(120 / steps, abs=0.1)
            await until(app, r"(?s)Tokens/s [\d.]+, peak [1-9].*█.*First token \d.*Each token \d.*q quits")

            server.process.send_signal(signal.SIGSTOP)
            await until(app, "has not answered")
            server.process.send_signal(signal.SIGCONT)
            await until(app, r"Up 0:0\d:\d\d\. +q quits")
        await until(app, "no server is listening")
        with Server(folder, *flags, "--drafters", "none") as server:
            assert server.send(COMPLETIONS, LOOP | {"n": 3}, headers=KEY).status == 200  # more than before
            await until(app, r"(?s)Speculation is off.*ended +1 \(0 failed\).*Restarts seen: 1")
            for size in ((20, 5), (1, 1), (200, 60)):
                await pilot.resize_terminal(*size)
            await until(app, re.escape(folder.name))

    watch(Source(f"127.0.0.1:{port}/v1", "sesame", timeout=0.5), scenario)


def test_the_command_passes_the_key_and_gives_the_terminal_back(folder):
    with Server(folder, "--threads", "1", "--api-key", "sesame") as server:
        watch(Source(server.url), lambda app, _: until(app, "wants an API key"))
        watch(Source(server.url, "wrong"), lambda app, _: until(app, "refused this API key"))
        for code, leave in ((130, lambda: screen.type("\x03")), (143, lambda: screen.process.terminate())):
            with Screen("top", server.url, env={"LONGSTRIDE_API_KEY": "sesame"}) as screen:
                screen.until("Up 0:0")
                leave()
                screen.until("\x1b[?1049l")
                assert screen.finish()[0] == code


def test_whatever_else_answers_is_named_and_its_text_stays_text():
    def reply(body, status=b"200 OK"):
        return b"HTTP/1.1 %s\r\nConnection: close\r\n\r\n%s" % (status, body)

    hostile = (
        b'longstride_model_info{model="[red]a[/]\x1b[2J\\nb[/x]"} 1\nlongstride_generated_tokens_total 5\n'
        b'longstride_drafted_tokens_total{drafter="[/]\x07"} 1\nlongstride_uptime_seconds +Inf\n'
        b"longstride_cache_pages NaN\nlongstride_sequences_running -1\nlongstride_requests_total 1\n"
    )
    cases = [
        (reply(b"", b"404 Not Found"), "not a Longstride server: /metrics answered 404"),
        (reply(b"", b"302 Found\r\nLocation: /elsewhere"), "answered 302"),
        (reply(b"", b"502 Bad Gateway"), "The server answered 502"),
        (reply(b"<html>\xff</html>"), "not Prometheus text"),
        (reply(b"go_threads 4\n"), "another program's"),
        (reply(b"#" * (1 << 23)), "far too long"),
        (b"SSH-2.0\r\n\r\n", "does not speak HTTP"),
        (reply(b'longstride_model_info{model="m"} 1\n'), "The model is loading"),
        (reply(hostile), "(?s)" + re.escape(r"[red]a[/]\x1b[2J b[/x]") + ".*" + re.escape(r"[/]\x07")),
        (None, "has not answered in 0.5 s"),  # a byte now and then, for ever
    ]
    listener = socket.create_server(("127.0.0.1", 0))

    async def scenario(app, pilot):
        async def answer(reader, writer):
            try:
                await reader.readuntil(b"\r\n\r\n")
                writer.write(data or reply(b""))
                while data is None:
                    writer.write(b"#")
                    await writer.drain()
                    await asyncio.sleep(0.05)
            except (OSError, EOFError):
                pass
            finally:
                writer.close()

        data = cases[0][0]
        server = await asyncio.start_server(answer, sock=listener)
        for data, expected in cases:  # noqa: B007 (`answer` reads it)
            await until(app, expected)
        server.close()

    watch(Source(f"127.0.0.1:{listener.getsockname()[1]}", timeout=0.5), scenario)


def reading(at, tokens, *, started=1, steps=0, waits=(0, 0)):
    values = {
        'model_info{model="m"}': 1,
        "start_time_seconds": started,
        "generated_tokens_total": tokens,
        "decode_steps_total": steps,
        "time_to_first_token_seconds_sum": waits[0],
        "time_to_first_token_seconds_count": waits[1],
    }
    return Reading.parse("".join(f"longstride_{k} {v}\n" for k, v in values.items()).encode(), at)


def test_rates_are_never_taken_across_a_gap_or_a_restart():
    history = History()
    history.add(reading(0, 100, waits=(9, 1)))
    history.add(reading(2, 150, waits=(10, 5)))
    history.miss()
    history.add(reading(9, 900))
    history.add(reading(10, 5000, started=2))
    history.add(reading(11, 5030, started=2))
    history.add(reading(12, 7, started=2))
    assert list(history.points) == [Point(), Point(25, 0.25), Point(), Point(), Point(), Point(30), Point()]
    assert history.restarts == 2


def test_tokens_per_step_covers_the_last_minute():
    history = History()
    for at, tokens, steps in ((0, 0, 0), (30, 100, 10), (70, 130, 20)):
        history.add(reading(at, tokens, steps=steps))
    assert history.recent_ratio("generated_tokens_total", "decode_steps_total") == 3


def test_a_chart_starts_at_zero_and_tells_zero_from_a_gap():
    assert columns([None, 0, 10, 15, 20], 2) == ["   ▄█", " ▁███"]


@pytest.mark.parametrize(
    ("url", "address"),
    [
        ("localhost:9", "http://localhost:9"),
        ("http://[::1]:9/metrics", "http://[::1]:9"),
        ("https://me:secret@localhost/llm/v1/", "https://localhost/llm"),
    ],
)
def test_an_address_is_taken_as_people_write_it(url, address):
    assert Source(url).address == address


@pytest.mark.parametrize(
    "url", ["", "ftp://localhost", "localhost:x", "localhost:99999", "http://[", "a\x1b"]
)
def test_a_bad_address_is_refused(url):
    with pytest.raises(OptionError, match="not a server's address"):
        Source(url)


def test_the_default_address_is_the_servers():
    defaults = {name: p.default for name, p in inspect.signature(serve).parameters.items()}
    assert inspect.signature(top).parameters["url"].default == "http://{host}:{port}".format(**defaults)


def test_a_pipe_is_refused(longstride):
    with socket.create_server(("127.0.0.1", 0)) as ours:
        code, out, err = longstride("top", f"127.0.0.1:{ours.getsockname()[1]}")
    assert (code, out) == (2, "")
    assert re.fullmatch(r"longstride: top needs a terminal.*/metrics\.\n", err)
