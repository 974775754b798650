import errno
import io
import re
import signal
import sys
import time
from pathlib import Path

from longstride.cli.training_progress import TrainingProgress
from longstride.training.budget import Budget


def test_a_run_is_interrupted_resumed_and_used(start, longstride, tiny_folder, tmp_path):
    (tmp_path / "prompts.jsonl").write_text(
        '{"prompt": "Hello"}\n{"messages": [{"role": "user", "content": "Hi"}]}\n'
    )
    command = ("train-head", tiny_folder, "-o", "my head", "--prompts", "prompts.jsonl", "--threads", 1)
    process = start(*command)
    assert process.stderr.readline().startswith(b"Training for 1:00:00, with at most ")
    while not list(tmp_path.rglob("samples-*")):
        assert process.poll() is None
        time.sleep(0.01)
    process.send_signal(signal.SIGTERM)
    _, err = process.communicate(timeout=60)
    assert process.returncode == 128 + signal.SIGTERM
    assert b"The same command resumes." in err

    code, out, err = longstride(*command, "--minutes", 0.01)
    assert (code, out) == (0, "")
    assert err.startswith("Resuming at ")
    assert re.search(r"Held-out acceptance, by draft step: \d+% \d+% \d+%\.\n.* --draft 'my head'\n$", err)

    ask = ("run", tiny_folder, "-p", "Hello", "--max-tokens", 20, "--temperature", 0)
    code, out, err = longstride(*ask, "--draft", "my head", python=("-X", "importtime"))
    assert (code, out) == longstride(*ask, "--drafters", "none")[:2]
    assert code == 0 and " torch" not in err


def test_a_terminal_that_has_hung_up_does_not_end_the_run(tmp_path, monkeypatch):
    lost = []

    class HungUp(io.StringIO):
        def write(self, text):
            lost.append(text)
            raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr("longstride.cli.status_line._LINE_SECONDS", 0)
    monkeypatch.setattr(sys, "stderr", io.StringIO())
    progress = TrainingProgress("model", tmp_path)
    progress.started(Budget(60, lambda: 0, 0), 10**9, resumed=False)
    monkeypatch.setattr(sys, "stderr", HungUp())
    progress.wrote(100)
    progress.learned(1, 2, [0.5])
    assert len(lost) == 2


def test_the_closing_advice_is_a_command_that_finds_the_head(capsys):
    for output, revision, flags in ((None, "v1", "--revision v1"), (Path("auto"), None, "--draft ./auto")):
        progress = TrainingProgress("owner/name", output, revision)
        progress.started(Budget(60, lambda: 0, 0), 10**9, resumed=False)
        progress.finished(100, [0.5])
        assert capsys.readouterr().err.endswith(f"Use it with: longstride run owner/name {flags}\n")


def test_a_bad_prompts_file_is_named_by_line(longstride, tiny_folder, tmp_path):
    (tmp_path / "prompts.jsonl").write_text('{"prompt": "Hello"}\nHi\n')
    code, _, err = longstride("train-head", tiny_folder, "-o", "head", "--prompts", "prompts.jsonl")
    assert code != 0 and "prompts.jsonl, line 2 is not valid JSON" in err
    assert not (tmp_path / "head").exists()
