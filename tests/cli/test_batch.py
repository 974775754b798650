"""`longstride batch`, as a real process."""

import os
import pty
import re
import signal
import subprocess
from contextlib import suppress

import pytest

from tests.batch.jobs import read, read_table, run_job, settled, text_of, write
from tests.cli.screen import unstyled
from tests.server.harness import COMMAND, STEPPED, eventually, patched
from tests.support.models import chain, scripted_model

LINES = [{"prompt": f"line {n}", "max_tokens": 1 + n % 7} for n in range(200)]
HOSTILE = "\x1b]0;title\x07[bold red]\x9b"


@pytest.fixture(scope="module")
def expected(tiny_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("expected")
    return settled(run_job(tiny_folder, write(folder / "in", LINES), folder / "out"))


@pytest.fixture
def arguments(tiny_folder, tmp_path):
    return ["batch", tiny_folder, "-i", write(tmp_path / "in", LINES), "-o", tmp_path / "out"]


def test_a_table_from_a_pipe_under_a_constraint(longstride, tiny_folder, tmp_path):
    table = "Text;ID\r\né;a\r\none;two;three\r\n".encode("utf-16")
    flags = ["-i", "-", "-o", "out", "--template", "Say {text}", "--choice", "yes"]
    code, out, err = longstride("batch", tiny_folder, *flags, stdin=table)
    answered, failed = read(tmp_path / "out")
    assert (code, out, answered["custom_id"], text_of(answered), failed["line"]) == (1, "", "a", "yes", 3)
    assert re.search(
        r"Line 3: Its cells .*\n.*\nWrote out in 0:\d\d:\d\d at .*: 1 answered, 1 failed.\n$", err
    )
    code, _, err = longstride("batch", tiny_folder, *flags, stdin=table)
    assert (code, err.splitlines()[-1]) == (1, "out is already complete: 1 answered, 1 failed.")


def test_a_spreadsheet_from_one_command(longstride, tiny_folder, tmp_path):
    (tmp_path / "in.txt").write_bytes('Export\nid\ttext\n007\t"café\n8\t55"\n'.encode("cp1252"))
    command = ["batch", tiny_folder, "-i", "in.txt", "--table", "t.xlsx", "--template", "{text}"]
    flags = ["--encoding", "cp1252", "--delimiter", "tab", "--no-quotes", "--system", "Hi.", "--retry"]
    code, _, err = longstride(*command, *flags, "--choice", "yes")
    assert (code, err.splitlines()[0]) == (0, "The header is on line 2. What is above it is left out.")
    rows = [["007", '"café', "yes", "stop", None], ["8", '55"', "yes", "stop", None]]
    assert (read_table(tmp_path / "t.xlsx")[1:], len(read(tmp_path / "t.records.jsonl"))) == (rows, 2)

    (tmp_path / "schema.json").write_text('{\n"type": }')
    code, _, err = longstride(*command, "--json-schema", "schema.json")
    assert (code, "schema.json is not valid JSON: Expecting value: line 2" in err) == (2, True)


def test_a_job_from_a_release_with_other_arithmetic_resumes_and_says_so(longstride, tiny_folder, tmp_path):
    command = ["batch", tiny_folder, "-i", write(tmp_path / "in", LINES[:3]), "-o", "out"]
    first, second, _ = run_job(tiny_folder, tmp_path / "in", tmp_path / "out")
    del first["arithmetic"]  # as the first release wrote it
    write(tmp_path / "out", [first, second])
    assert "--kv was not given then" in longstride(*command, "--kv", "f16")[2]
    code, _, err = longstride(*command)
    assert (code, "The arithmetic has changed since 1 of those" in err) == (0, True)
    assert read(tmp_path / "out")[:2] == [first, second]


def test_after_a_full_disk_ctrl_c_and_a_kill_the_same_command_resumes(
    longstride, arguments, expected, tmp_path
):
    def count():
        return (tmp_path / "out").read_bytes().count(b"\n")

    full_disk = patched("import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (15000, 15000))")
    result = subprocess.run([*full_disk, *arguments], capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    assert result.stderr.endswith("File too large. Its records are safe, and the same command resumes.\n")
    assert 0 < len(read(tmp_path / "out")) < 30

    for sent in (signal.SIGINT, signal.SIGKILL):
        before = count()
        pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "bufsize": 0}
        with subprocess.Popen([*patched(STEPPED), *arguments], **pipes) as process:
            try:
                process.stdin.write(b"." * 10)
                eventually(lambda before=before: count() > before)
            finally:
                process.send_signal(sent)
                err = process.communicate(timeout=60)[1].decode().replace("<step>", "")
        assert (process.returncode, "Traceback" in err, count() < len(LINES)) == (-sent, False, True)
        assert (f"Stopped with {count()} of 200 done" in err) == (sent == signal.SIGINT)

    before = count()
    code, _, err = longstride(*arguments)
    assert (code, err.splitlines()[0]) == (0, f"Resuming with {before} of 200 done.")
    assert settled(read(tmp_path / "out")) == expected


def test_on_a_terminal_there_is_a_bar_and_no_text_acts_on_it(tmp_path):
    refusing = "{{ raise_exception(messages[0].content) if messages[0].name else '\n' }}"
    folder = scripted_model(tmp_path / "model", chain("\n", HOSTILE), template=refusing)
    lines = [{"prompt": "hi"}, {"messages": [{"role": "user", "content": HOSTILE, "name": "x"}]}]
    command = [*COMMAND, "batch", folder, "-i", write(tmp_path / "in", lines), "-o", tmp_path / "[b]out"]
    screen, terminal = pty.openpty()
    shown = b""
    with subprocess.Popen(command, stderr=terminal, env=os.environ | {"TERM": "xterm", "COLUMNS": "80"}):
        os.close(terminal)
        with suppress(OSError):  # as Linux says that the other end has closed
            while data := os.read(screen, 4096):
                shown += data
    os.close(screen)
    assert all(text in shown for text in (b"0 of 2", rb"\x1b]0;title\x07[bold red]\x9b", b"[b]out"))
    assert b"\x07" not in shown
    bar = shown.decode().rpartition("\x1b[?25l")[2].partition("\x1b[?25h")[0]  # drawn with the cursor hidden
    assert "0 of 2" in bar
    assert len(unstyled(bar) + "^C") < 80
    assert text_of(read(tmp_path / "[b]out")[0]) == HOSTILE
    assert re.fullmatch(rb"[ -~\n]+", (tmp_path / "[b]out").read_bytes())


def test_a_logged_failure_does_not_act_on_the_terminal(tiny_folder, tmp_path):
    fault = (
        "from longstride.session.session import Session\n"
        f"def fail(*_): raise RuntimeError({HOSTILE!r})\n"
        "Session.generate = fail"
    )
    arguments = ["batch", tiny_folder, "-i", write(tmp_path / "in", LINES[:1]), "-o", tmp_path / "out"]
    result = subprocess.run([*patched(fault), *arguments], capture_output=True, timeout=60)
    assert result.returncode == 1
    assert rb"RuntimeError: \x1b]0;title\x07" in result.stderr
    assert b"\x1b" not in result.stderr


def test_the_input_is_never_the_output(longstride, arguments, tmp_path):
    code, _, err = longstride(*arguments[:-1], "in")
    assert (code, err.count("\n"), read(tmp_path / "in")) == (2, 1, LINES)


def test_help_does_not_load_the_engine(longstride):
    code, out, err = longstride("batch", "--help", python=["-X", "importtime"])
    assert (code, "--template" in out) == (0, True)
    assert not re.search(r"numpy|_native|longstride\.(batch|engine|server)", err)
