"""A long prompt's progress, in `run`, in `chat` and in the metrics that `top` reads."""

import threading
from unittest.mock import Mock

import pytest

from longstride.cli import prefill_progress, status_line
from longstride.cli.dashboard.history import History
from longstride.cli.dashboard.panels import Load
from longstride.cli.dashboard.source import Reading
from tests.cli.screen import Screen, unstyled
from tests.cli.test_chat import READY
from tests.server.harness import COMPLETIONS, STEPPED, Server, patched

# The engine stops before its second step, until the file `go` exists.
HELD = """
import os, time
from longstride.engine.step import Engine
step = Engine.step
def held(self):
    while self.scheduler.running and not os.path.exists({go!r}):
        time.sleep(0.01)
    step(self)
Engine.step = held
"""


@pytest.mark.parametrize("command", ["run", "chat"])
def test_a_terminal_shows_a_bar_until_the_answer_begins(tiny_folder, tmp_path, command):
    flags = ["-p", "a" * 281] if command == "run" else ["--no-history"]
    patch = HELD.format(go=str(tmp_path / "go"))
    with Screen(command, tiny_folder, "--max-tokens", 2, *flags, patch=patch) as screen:
        if command == "chat":
            screen.until(READY)
            screen.type("a" * 281 + "\r")
        assert "Reading the prompt: 128" in unstyled(screen.until("128 of 300 tokens"))
        (tmp_path / "go").touch()
        screen.until("to first token")


def test_the_bar_waits_for_a_prompt_that_is_slow_to_reach_the_engine(monkeypatch):
    readings, shown, seen = iter([(0, 0), (0, 0)]), [], threading.Event()

    def pieces():
        seen.wait(10)
        yield "piece"

    def line(describe):
        shown.append(describe())
        seen.set()
        return Mock()

    monkeypatch.setattr(prefill_progress, "_DELAY_SECONDS", 0)
    monkeypatch.setattr(status_line, "StatusLine", line)
    assert list(prefill_progress.with_prefill_progress(pieces(), lambda: next(readings, (5, 9)))) == ["piece"]
    assert shown == [(5, 9, "Reading the prompt: 5 of 9 tokens")]


def test_top_shows_how_much_has_been_read(tiny_folder):
    with Server(tiny_folder, "--threads", "1", command=patched(STEPPED)) as server:
        connection = server.open(COMPLETIONS, {"prompt": "a" * 400, "max_tokens": 1})
        server.allow(1)
        server.wait_until(**{"prefill_tokens:read": 128, "prefill_tokens:unread": 272})
        history = History()
        history.add(Reading.parse(server.send("/metrics").text.encode(), 0))
        assert "1, prefill 32% of 400" in Load(history, "load").render().plain
        server.allow(9)
        assert connection.getresponse().status == 200
        server.wait_until(**{"prefill_tokens:read": 0, "prefill_tokens:unread": 0})
