"""`longstride chat`, as a real process: on a terminal, and from a pipe."""

import io
import re
import signal
import socket
import stat
import subprocess
import sys
import tracemalloc

import pytest

from longstride import LLM, SamplingParams
from longstride.cli import main
from longstride.cli.files import read_lines
from longstride.cli.remote import _Card, _choose
from longstride.errors import ModelError
from tests.cli.screen import Screen, unstyled
from tests.server.harness import Server
from tests.support.models import chain, scripted_model

# A message's last character picks the answer, and the refusal of "?" shows what the model would have read.
TEMPLATE = (
    "{% if messages[0].content == 'forbidden' %}{{ raise_exception('No system role.') }}{% endif %}"
    "{% if messages[-1].content == '?' %}{{ raise_exception(messages | map(attribute='content') | list) }}"
    "{% endif %}{% for message in messages %}{{ message.content }}{% endfor %}"
)
HOSTILE = "\x1b]0;title\x07[bold]\x9b2J\r"
READY = "\x1b[?2004h"  # bracketed paste comes on with each prompt


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    table = (
        chain("1", "one")
        | chain("2", "two")
        | chain("3", "ping ", "pong ", "ping ")
        | chain("4", "<think>", "Hmm.", "</think>", "Yes.")
        | chain("5", HOSTILE)
        | chain("6", "fine", "nan")
        | chain("7", "a\u2028b\x85c")
    )
    folder = tmp_path_factory.mktemp("model")
    return scripted_model(folder, table, poison=["nan"], template=TEMPLATE, max_position_embeddings=1 << 17)


class Chat(Screen):
    def __init__(self, folder, state, *flags, **options):
        env = {"XDG_STATE_HOME": state, "LONGSTRIDE_THREADS": "1"}
        super().__init__("chat", folder, *flags, env=env, **options)
        self.banner = unstyled(self.until(READY))

    def say(self, keys):
        self.type(keys + "\r")
        return unstyled(self.until(READY))

    def contents(self):
        return re.search(r"refused these messages: (.*)", self.say("?"))[1]


def test_a_conversation_keeps_its_turns_through_failures_and_commands(folder, tmp_path):
    (tmp_path / "longstride").touch()  # where the history's folder should be
    with Chat(folder, tmp_path, "--system", "S", "--context", 64) as chat:
        assert "not saved" in chat.banner
        assert "\none\n2 tokens, " in chat.say("2\x7f1")
        assert "\ntwo\n" in chat.say("\x1b[200~a\r\n  b\x1b[201~\x1b\r2")  # a paste, then Alt-Enter
        assert "\nThinking:\nHmm.\n\nAnswer:\nYes.\n" in chat.say("4")
        kept = r"['S', '1', 'one', 'a\n  b\n2', 'two', '4', 'Yes.', '?']"
        assert chat.contents() == kept

        assert re.search("context holds 64.*as it was.*/trim", chat.say("x" * 70), re.S)
        assert "context holds 64" in chat.say("\x1b[A")
        assert re.search("\nfinenan\n.*NaN.*as it was", chat.say("6"), re.S)
        assert "no command /clera" in chat.say("/clera")
        assert "/clear" in chat.say("/help")
        assert "tokens" not in chat.say("  ")
        assert chat.contents() == kept

        assert "2 of 3" in chat.say("/trim")
        assert chat.contents() == "['S', '4', 'Yes.', '?']"
        assert "context of 64 tokens is full" in chat.say("3")
        chat.say("/clear")
        assert r"\x1b]0;title\x07[bold]\x9b2J" + "\n" in chat.say("/etc/5")
        assert chat.contents() == repr(["S", "/etc/5", HOSTILE, "?"])
        chat.type("/exit\r")
        assert chat.finish()[0] == 0


def test_ctrl_c_stops_only_the_answer_and_messages_are_saved_privately(folder, tmp_path):
    history = tmp_path / "longstride" / "chat-history-v1"
    with Chat(folder, tmp_path) as chat:
        assert "longstride/chat-history-v1" in chat.banner
        chat.type("3\r")
        chat.until("pong ping")
        chat.type("\x03")
        assert "Stopped." in chat.until(READY)
        chat.type("abandoned\x03")
        chat.until(READY)
        assert re.fullmatch(r"\['3', 'ping pong ping [a-z ]*', '\?'\]", chat.contents())
        assert "\ntwo\n" in chat.say("secret 2")
        chat.type("\x04")
        assert chat.finish()[0] == 0
    assert [stat.S_IMODE(path.stat().st_mode) for path in (history.parent, history)] == [0o700, 0o600]

    with Chat(folder, tmp_path, stdout=subprocess.PIPE) as chat:
        chat.until(">>>")
        chat.say("\x1b[A")
        chat.say("4")
        chat.say("5")
        chat.type("\x04")
        assert chat.finish()[0] == 0
        assert chat.process.stdout.read().decode() == f"two\nYes.\n{HOSTILE}\n"


def test_no_history_saves_nothing(folder, tmp_path):
    with Chat(folder, tmp_path, "--no-history") as chat:
        assert "\none\n" in chat.say("1")
    assert not list(tmp_path.iterdir())


def test_a_history_linked_to_what_is_no_file_is_left_alone(folder, tmp_path):
    """A folder stands for /dev/null, which root could make unusable for everyone else."""
    (tmp_path / "longstride").mkdir()
    (tmp_path / "longstride" / "chat-history-v1").symlink_to(tmp_path / "shared")
    (tmp_path / "shared").mkdir()
    mode = (tmp_path / "shared").stat().st_mode
    with Chat(folder, tmp_path) as chat:
        assert "not saved" in chat.banner
    assert (tmp_path / "shared").stat().st_mode == mode


def test_piped_lines_are_not_kept():
    stream = io.BufferedReader(io.BytesIO((b"a" * 1000 + b"\r\nb\n") * 500))
    tracemalloc.start()
    try:
        lines = set(read_lines(stream, "input"))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert lines == {"a" * 1000 + "\n", "b\n"}
    assert peak < 100_000


@pytest.fixture
def piped(monkeypatch, capfdbinary):
    """Runs the command in this process, which is quicker. Returns its exit code and its two outputs."""

    def run(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "argv", ["longstride", "chat", *map(str, arguments)])
        monkeypatch.setenv("LONGSTRIDE_THREADS", "1")
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(stdin))))
        monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # Typer replaces it
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, *(data.decode() for data in capfdbinary.readouterr())

    return run


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_piped_lines_get_the_answers_that_python_gives(piped, tiny_folder, encoding):
    lines = "Hi Ċ\r\n\r\n/usr\r\n/clear\r\nHi Ċ".encode(encoding)  # in UTF-16, Ċ holds a line feed's byte
    flags = "--system", "Be brief.", "--seed", 3, "--max-tokens", 20, "--show-drafts"
    code, out, err = piped(tiny_folder, *flags, stdin=lines)
    messages, answers = [{"role": "system", "content": "Be brief."}], []
    with LLM(tiny_folder) as llm:
        for text in ("Hi Ċ", "/usr"):
            messages.append({"role": "user", "content": text})
            params = SamplingParams(seed=3, max_tokens=20, temperature=0.8, top_k=40, min_p=0.05)
            answers.append(llm.chat(messages, params)[0].text)
            messages.append({"role": "assistant", "content": answers[-1]})
    assert (code, out) == (0, "".join(f"{answer}\n" for answer in [*answers, answers[0]]))
    assert "\x1b" not in err


def test_a_pipe_is_answered_a_line_at_a_time_and_ctrl_c_ends_it(start, folder):
    process = start("chat", folder)
    for line, answer in ((b"1\n", b"one\n"), (b"2\n", b"two\n")):
        process.stdin.write(line)
        process.stdin.flush()
        assert process.stdout.readline() == answer
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == -signal.SIGINT


@pytest.mark.parametrize(
    ("flags", "stdin", "expected", "message"),
    [
        ([], b"1\n?\n2\n", "one\n", "template refused"),
        ([], b"1\ncaf\xe9\n", "one\n", "not UTF-8 on line 2"),
        (["--system", "forbidden"], b"", "", "No system role"),
    ],
    ids=["refusal", "encoding", "system prompt"],
)
def test_a_failure_ends_a_piped_chat(piped, folder, flags, stdin, expected, message):
    code, out, err = piped(folder, *flags, stdin=stdin)
    assert (code, out) == (2, expected)
    assert message in err.splitlines()[-1]


def test_a_model_with_no_template_is_refused_before_any_message(piped, tmp_path):
    code, out, err = piped(scripted_model(tmp_path / "base", {}, template=None))
    assert (code, out) == (1, "")
    assert re.fullmatch("longstride: .* has no chat template.*run --raw.*\n", err)


@pytest.fixture(scope="module")
def server(folder):
    with Server(folder, "--threads", "1", "--api-key", "sesame") as running:
        yield running


@pytest.mark.parametrize(
    "flags",
    [
        ["--system", "S", "--max-tokens", 9],
        ["--temperature", 90, "--top-k", 9, "--seed", 5, "--max-tokens", 1, "--stop", "on"],
        ["--choice", "pong ", "--choice", "ping ", "--seed", 1],
    ],
)
def test_a_server_gives_the_answers_of_a_chat_in_the_process(piped, folder, server, flags):
    def outcome(*where):
        code, out, err = piped(*where, *flags, "--show-drafts", stdin=b"1\n3\n4\n5\n7\n?\n")
        return code, out, re.findall(r"^\d+ tokens|refused.*", err, re.M), err.count("Guessed by")

    local = outcome(folder)
    assert (local[0], len(local[2]), local[3]) == (2, 6, 5)
    assert outcome("--url", f"{server.url}/v1/", "--api-key", "sesame") == local


def test_a_chat_with_a_server_stops_it_and_outlives_it(folder, tmp_path):
    with (
        Server(folder, "--threads", "1", wait=False) as server,
        Chat("any", tmp_path, "--url", f"127.0.0.1:{server.port}") as chat,
    ):
        assert "with a context of 131072 tokens" in chat.banner
        assert "\nThinking:\nHmm.\n\nAnswer:\nYes.\n" in chat.say("4")
        assert r"\x1b]0;title\x07[bold]\x9b2J" + "\n" in chat.say("5")
        assert re.search("\nfinenan\n.*NaN.*as it was", chat.say("6"), re.S)
        chat.type("3\r")
        chat.until("pong ping")
        chat.type("\x03")
        assert "Stopped." in chat.until(READY)
        server.wait_for("status=499")

        chat.type("3\r")
        chat.until("pong ping")
        server.process.kill()
        assert re.search("connection broke.*as it was", chat.until(READY), re.S)
        assert "no server is listening there" in chat.say("1")


def test_a_chat_that_cannot_use_its_server_says_why(piped, server, monkeypatch):
    def refusal(*arguments, stdin=b""):
        code, out, err = piped(*arguments, stdin=stdin)
        assert (code > 0, out) == (True, "")
        return err

    monkeypatch.setenv("LONGSTRIDE_URL", server.url)
    assert "wants an API key" in refusal()
    assert "refused this API key" in refusal("--api-key", "other")
    monkeypatch.setenv("LONGSTRIDE_API_KEY", "sesame")
    assert "--weights cannot be used with --url" in refusal("--weights", "q4")
    assert "context holds 131072" in refusal(stdin=b"x" * 140_000)
    assert "no route GET /other/v1/models" in refusal("--url", f"{server.url}/other")
    assert "is not a server's address" in refusal("--url", "ftp://127.0.0.1")
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        assert "no server is listening there" in refusal("--url", f"127.0.0.1:{unheard.getsockname()[1]}")


def test_a_name_picks_one_of_a_servers_chat_models():
    kinds = {"embedder": "embedding", "ollama:pirate": "chat", "Pirate": "chat", "ollama:owl:1b": "chat"}
    cards = [_Card(id=name, root=name, max_model_len=9, capabilities=[kind]) for name, kind in kinds.items()]
    chosen = [_choose(cards, name).id for name in (None, "Pirate", "owl:1B")]
    assert chosen == ["ollama:pirate", "Pirate", "ollama:owl:1b"]
    with pytest.raises(ModelError, match=r"no chat model 'embedder'\. It has: ollama:pirate, Pirate, "):
        _choose(cards, "embedder")
    with pytest.raises(ModelError, match="no model that can chat"):
        _choose(cards[:1], None)
