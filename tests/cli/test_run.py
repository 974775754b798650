"""`longstride run`, as a real process."""

import re
import signal
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from longstride import LLM, SamplingParams
from tests.server.harness import COMMAND
from tests.support.models import chain, random_model, scripted_model

SUMMARY = re.compile(
    r"(\d+) tokens, [\d.]+ tokens/s, [\d.]+ tokens per step, [\d.]+ s to first token, seed (\d+)\n"
)
GREETING = "Hello é漢🦊"


def write_model(folder):
    table = chain("\n", "Hello", " ", *"é漢🦊".encode()) | chain(*"1234") | chain(*"aba") | chain(*"xy!")
    return scripted_model(folder, table, poison=["!"], max_position_embeddings=1 << 17)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"))


def test_the_answer_goes_to_stdout_as_utf8_and_one_line_to_stderr(longstride, folder):
    code, out, err = longstride("run", folder, "-p", "1", env={"PYTHONIOENCODING": "ascii"})
    assert (code, out) == (0, GREETING)
    assert SUMMARY.fullmatch(err)[1] == "12"


@pytest.mark.parametrize(
    ("stdin", "expected"), [(b"1", "234"), (b"1\n", GREETING), ("1".encode("utf-16"), "234")], ids=repr
)
def test_raw_continues_standard_input_as_it_is(longstride, folder, stdin, expected):
    assert longstride("run", folder, "--raw", stdin=stdin)[:2] == (0, expected)


def test_flags_mean_what_they_do_in_python_and_the_reported_seed_replays(longstride, tiny_folder):
    flags = "--max-tokens 30 --temperature 0.8 --weights q4 --threads 2 --context 64 --cache-memory 1MB"
    code, out, err = longstride("run", tiny_folder, *flags.split(), "--drafters", "none", stdin=b"hi\r\n")
    params = SamplingParams(max_tokens=30, temperature=0.8, seed=int(SUMMARY.fullmatch(err)[2]))
    with LLM(tiny_folder, weights="q4") as llm:
        assert (code, out) == (0, llm.chat([{"role": "user", "content": "hi"}], params)[0].text)
    assert longstride("run", tiny_folder, *flags.split(), "-p", "hi", "--seed", params.seed)[1] == out


def test_blank_lines_around_a_piped_message_are_not_part_of_it(longstride, tmp_path):
    folder = scripted_model(tmp_path / "model", {}, template="{{ raise_exception([messages[0].content]) }}")
    saved = "\r\n \r\n  a\r\n\r\nb \r\n\t\r\n\r\n".encode("utf-8-sig")
    assert repr(["  a\n\nb"]) in longstride("run", folder, stdin=saved)[2]


@pytest.mark.parametrize("limit", [0, 1])
def test_the_shortest_answers_still_get_their_line(longstride, folder, limit):
    code, out, err = longstride("run", folder, "-p", "hi", "--max-tokens", limit)
    assert (code, out, SUMMARY.fullmatch(err)[1]) == (0, "Hello" * limit, str(limit))


@pytest.mark.parametrize(
    ("flags", "stdin", "message"),
    [
        ([], b"\n \n", "The prompt is empty"),
        ([], b"caf\xe9", "not UTF-8 on line 1"),
        (["--temperature", "nan"], b"hi", "temperature must be"),
        (["--weights", "q5"], b"hi", "weights must be"),
        (["--context", "128", "--raw"], b"a" * 129, "129 tokens, but the context holds 128"),
    ],
    ids=["empty", "encoding", "parameter", "option", "too long"],
)
def test_bad_usage_is_one_line_and_exit_code_2(longstride, folder, flags, stdin, message):
    code, out, err = longstride("run", folder, *flags, stdin=stdin)
    assert (code, out) == (2, "")
    assert re.fullmatch(f"longstride: .*{message}.*\n", err)


@pytest.mark.parametrize("model", ["./absent", "owner/absent"])
def test_an_unknown_model_is_one_line_and_exit_code_1(longstride, model):
    code, out, err = longstride("run", model, "-p", "hi")
    assert (code, out) == (1, "")
    assert re.fullmatch(f"longstride: .*{model}.*\n", err)


def test_a_failure_midway_keeps_the_text_so_far(longstride, folder):
    code, out, err = longstride("run", folder, "--raw", "-p", "x")
    assert (code, out) == (1, "y!")
    assert re.fullmatch("longstride: .*NaN.*\n", err)


def test_a_closed_pipe_ends_it_quietly(start, folder):
    process = start("run", folder, "--raw", "-p", "a", stdin=subprocess.DEVNULL)
    assert process.stdout.read(4) == b"baba"
    process.stdout.close()
    assert process.wait(60) == 141
    assert process.stderr.read() == b""


def test_closed_streams_leave_the_answer_exact(folder):
    command = ["sh", "-c", '"$@" <&- 2>&-', "sh", *COMMAND, "run", folder, "-p", "hi"]
    result = subprocess.run(command, capture_output=True, timeout=60)
    assert (result.returncode, result.stdout.decode()) == (0, GREETING)


def test_ctrl_c_ends_it_by_its_signal_so_that_a_shells_loop_stops(start, folder):
    process = start("run", folder, "--raw", "-p", "a", stdin=subprocess.DEVNULL)
    assert process.stdout.read(4) == b"baba"
    process.send_signal(signal.SIGINT)
    _, err = process.communicate(timeout=60)
    assert (process.returncode, err.strip()) == (-signal.SIGINT, b"")


def test_a_cached_model_runs_with_no_request_to_the_hub_and_without_torch(longstride, tmp_path):
    repository, commit, requests = tmp_path / "cache" / "models--owner--tiny", "c0ffee00" * 5, []
    write_model(repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)

    class Hub(BaseHTTPRequestHandler):
        def handle(self):
            requests.append(self.rfile.readline())

    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        env = {"HF_HUB_OFFLINE": "0", "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}"}
        code, out, err = longstride("run", "owner/tiny", "-p", "hi", env=env, python=["-X", "importtime"])
        hub.shutdown()
    assert (code, out, requests) == (0, GREETING, [])
    imported = set(re.findall(r"\| +(\w+)", err))
    assert "tokenizers" in imported
    assert not imported & {"torch", "transformers"}


def test_piped_input_is_appended_to_the_prompt(longstride, tmp_path):
    folder = random_model(tmp_path / "m", template="{{ raise_exception([messages[0].content]) }}")
    assert repr(["Review:\n\na\nb"]) in longstride("run", folder, "-p", "Review:", stdin=b"a\r\nb\n")[2]
    assert repr(["Review:"]) in longstride("run", folder, "-p", "Review:")[2]


@pytest.mark.parametrize(
    ("generation", "flags", "settings"),
    [
        ({}, [], {"temperature": 0.8, "top_k": 40, "min_p": 0.05}),
        ({}, ["--top-p", 0.99], {"top_p": 0.99}),
        ({"temperature": 1.5}, [], {}),
    ],
)
def test_usual_settings_apply_only_where_nobody_has_chosen_any(
    longstride, tmp_path, generation, flags, settings
):
    folder = random_model(tmp_path / "m", generation=generation)
    with LLM(folder) as llm:
        [result] = llm.chat(
            [{"role": "user", "content": "hi"}], SamplingParams(seed=1, max_tokens=40, **settings)
        )
    flags = [*flags, "--seed", 1, "--max-tokens", 40]
    assert longstride("run", folder, "-p", "hi", *flags)[1] == result.text
    if not generation:
        assert longstride("chat", folder, *flags, stdin=b"hi\n")[1] == result.text + "\n"
