"""`longstride run` with a prediction, a draft model or a ceiling on guesses."""

import codecs
import json

import pytest
from typer.testing import CliRunner

from longstride.cli.app import app
from tests.support.engine import CheckEverything
from tests.support.models import chain, scripted_model

ANSWER = "abcdefghijkl\nmnopqrstuvwxy"  # 27 tokens with its EOS


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return scripted_model(tmp_path_factory.mktemp("model"), chain(">", *ANSWER))


@pytest.fixture
def steps(folder, monkeypatch):
    """Runs in this process, where every guess can be checked whatever the machine's speed."""
    monkeypatch.setattr("longstride.loading.load.Planner", CheckEverything)
    monkeypatch.setattr("longstride.cli.run.read_lines", lambda *_: [])  # the runner's input is no real file

    def run(*flags):
        result = CliRunner().invoke(app, ["run", str(folder), "--raw", "-p", ">", *map(str, flags)])
        assert (result.exit_code, result.stdout) == (0, ANSWER)
        return round(27 / float(result.stderr.split(", ")[2].split()[0]))

    return run


@pytest.mark.parametrize(
    "data",
    [
        ANSWER.encode(),
        codecs.BOM_UTF8 + ANSWER.encode(),
        ANSWER.replace("\n", "\r\n").encode(),
        ANSWER.encode("utf-16"),
    ],
    ids=["plain", "BOM", "CRLF", "UTF-16"],
)
def test_a_prediction_is_followed_however_it_was_saved(steps, tmp_path, data):
    (tmp_path / "old").write_bytes(data)
    assert steps("--drafters", "prediction", "--prediction", tmp_path / "old") == 2


def test_an_empty_prediction_is_no_prediction(steps, tmp_path):
    (tmp_path / "old").touch()
    assert steps("--drafters", "prediction", "--prediction", tmp_path / "old") == 27


@pytest.mark.parametrize(("flags", "count"), [((), 2), (("--max-draft", 1), 14), (("--max-draft", 0), 27)])
def test_a_draft_model_guesses_up_to_the_ceiling(steps, folder, flags, count):
    assert steps("--drafters", "model", "--draft", folder, *flags) == count


@pytest.mark.parametrize(
    ("data", "message"),
    [(None, "Cannot read old"), (b"ok\n\xff", "on line 2"), (b"a" * 600, "prediction has 600 tokens")],
    ids=["missing", "not UTF-8", "too long"],
)
def test_a_bad_prediction_gives_one_line(longstride, folder, tmp_path, data, message):
    if data is not None:
        (tmp_path / "old").write_bytes(data)
    code, out, err = longstride("run", folder, "-p", "hi", "--prediction", "old")
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert message in err


def test_a_draft_model_of_another_family_gives_one_line(longstride, folder, tmp_path):
    file = scripted_model(tmp_path / "other", {}) / "tokenizer.json"
    tokenizer = json.loads(file.read_text())
    tokenizer["model"]["vocab"] |= {"a": ord("b"), "b": ord("a")}
    file.write_text(json.dumps(tokenizer))
    code, out, err = longstride("run", folder, "-p", "hi", "--draft", file.parent)
    assert (code, out, err.count("\n")) == (1, "", 1)
    assert "cannot draft for" in err
