"""Every option can come from a LONGSTRIDE_ variable."""

import pytest
from typer.main import get_command

from longstride.cli.app import app


def parsed(monkeypatch, arguments, **variables):
    """The values that the command would be called with."""
    for name, value in variables.items():
        monkeypatch.setenv(f"LONGSTRIDE_{name}", value)
    group, values = get_command(app), {}
    group.commands[arguments[0]].callback = lambda **given: values.update(given)
    group.main(arguments, standalone_mode=False)
    return values


def test_variables_fill_in_what_the_command_line_leaves_out(monkeypatch):
    variables = {"MODEL": "a/b", "SEED": "1", "MAX_TOKENS": "7", "NO_HISTORY": "true", "THREADS": ""}
    values = parsed(monkeypatch, ["chat", "--seed", "2"], **variables)
    assert [values[name.lower()] for name in variables] == ["a/b", 2, 7, True, None]


@pytest.mark.parametrize(
    ("value", "stops"), [("the end, User:", ["the end", "User:"]), ('["a,b", "\\n"]', ["a,b", "\n"])]
)
def test_a_list_has_commas_or_is_json(monkeypatch, value, stops):
    assert list(parsed(monkeypatch, ["run"], STOP=value)["stop"]) == stops
    assert list(parsed(monkeypatch, ["run", "--stop", "own"])["stop"]) == ["own"]


def test_a_bad_value_names_its_variable_and_help_shows_no_key(longstride):
    variables = {"LONGSTRIDE_PORT": "tcp://x", "LONGSTRIDE_API_KEY": "hush"}
    code, _, err = longstride("serve", env=variables)
    assert code == 2
    assert "LONGSTRIDE_PORT" in err
    assert "hush" not in longstride("serve", "--help", env=variables)[1]
