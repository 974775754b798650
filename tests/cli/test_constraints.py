"""`longstride run` under a constraint, as a real process."""

import json

import pytest

SCHEMA = {"const": {"é": [1, None]}}


@pytest.mark.parametrize(
    ("flag", "content", "expected"),
    [
        ("--json-schema", json.dumps(SCHEMA, indent=2, ensure_ascii=False), '{"é": [1, null]}'),
        ("--grammar", '?start: "a" rest\nrest: "é"\n', "aé"),
        ("--grammar", '# A comment\nroot ::= "a" rest\nrest ::= "é"\n', "aé"),
    ],
)
def test_a_file_saved_on_windows_holds_the_answer(longstride, tiny_folder, tmp_path, flag, content, expected):
    (tmp_path / "file").write_text(content, encoding="utf-16", newline="\r\n")
    assert longstride("run", tiny_folder, "-p", "hi", flag, "file")[:2] == (0, expected)


def test_a_regex_holds_the_answer(longstride, tiny_folder):
    assert longstride("run", tiny_folder, "--regex", "a{3}/b", stdin=b"hi")[:2] == (0, "aaa/b")


def test_choices_filters_and_stop_strings_are_flags_too(longstride, tiny_folder):
    flags = "--choice one,two --choice one;two --stop , --stop ; --top-k 5 --top-p 0.9 --min-p 0.1"
    assert longstride("run", tiny_folder, "-p", "hi", *flags.split())[:2] == (0, "one")


def test_an_answer_that_is_cut_short_says_so(longstride, tiny_folder):
    code, out, err = longstride("run", tiny_folder, "-p", "hi", "--regex", "a{9}", "--max-tokens", "3")
    assert (code, out) == (0, "aaa")
    assert "cut short" in err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--json-schema", "missing"], "Cannot read missing"),
        (["--json-schema", "file"], "uniqueItems"),
        (["--regex", "a", "--grammar", "file"], "one constraint"),
    ],
)
def test_a_bad_constraint_gets_one_line(longstride, tiny_folder, tmp_path, arguments, cause):
    (tmp_path / "file").write_text('{"type": "array", "uniqueItems": true}')
    code, out, err = longstride("run", tiny_folder, "-p", "hi", *arguments)
    assert code != 0
    assert (out, err.count("\n")) == ("", 1)
    assert cause in err
