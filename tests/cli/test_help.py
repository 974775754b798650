"""Help and the version come at once, and bad usage has the usual exit code."""

import re

import pytest
from typer.main import get_command

from longstride.cli.app import app

HEAVY = {"numpy", "textual", "prompt_toolkit", "httpx2", "tokenizers", "huggingface_hub", "starlette", "rich"}


@pytest.mark.parametrize(
    "arguments", ["--version", "--help", *(f"{name} --help" for name in get_command(app).commands)]
)
def test_help_loads_nothing_heavy(longstride, arguments):
    code, out, err = longstride(*arguments.split(), python=["-X", "importtime"])
    imported = set(re.findall(r"\| +([\w.]+)", err))
    assert "typer" in imported
    assert not imported & {*HEAVY, "longstride.engine", "longstride._native"}
    assert code == 0
    assert re.match(r"Usage: longstride |longstride \d", out)


def test_bad_usage_exits_with_2(longstride):
    code, out, err = longstride("chat", "--no-such-flag")
    assert (code, out) == (2, "")
    assert "--no-such-flag" in err
