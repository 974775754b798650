"""`--show-drafts`: each token in its drafter's colour."""

import os
import re

import pytest
from rich.color import Color

from longstride.cli.terminal import DRAFTER_COLOURS, drafter_style, styled
from longstride.loading.options import EngineOptions
from tests.cli.screen import Screen, unstyled
from tests.server.harness import FIXED_COSTS
from tests.support.models import chain, scripted_model

WORDS = ["Roses", " are", " red", "\x1b[2J", ",", " violets", " blue", "."]
SHOWN = r"Roses are red\x1b[2J, violets blue."


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    folder = scripted_model(tmp_path_factory.mktemp("model"), chain("\n", *WORDS))
    (folder / "prediction").write_text("".join(WORDS))
    flags = "--drafters", "prediction", "--prediction", folder / "prediction", "--show-drafts"
    return "run", folder, "-p", "hi", *flags


def test_guessed_tokens_are_coloured_as_the_legend_says(command):
    with Screen(*command, patch=FIXED_COSTS) as screen:
        code, written = screen.finish()
    answer, legend, _ = written[written.index("Roses") :].splitlines()
    guessed, others = map(
        int, re.fullmatch(r"Guessed by: prediction (\d), no drafter (\d)", unstyled(legend)).groups()
    )
    assert (code, unstyled(answer), guessed + others) == (0, SHOWN, len(WORDS) + 1)
    assert guessed > others
    opened = re.findall(r"\x1b\[([0-9;]+)m[^\x1b]+\x1b\[0m", answer + legend)
    assert opened == ["38;5;28"] * (guessed + 1)
    assert (answer + legend).count("\x1b") == 2 * len(opened)


@pytest.mark.parametrize(
    ("term", "no_color", "expected"),
    [("xterm", "", "\x1b[38;5;32ma\x1b[0m"), ("xterm", "1", "\x1b[4ma\x1b[0m"), ("dumb", "", "a")],
)
def test_no_color_underlines_and_a_dumb_terminal_gets_no_style(monkeypatch, term, no_color, expected):
    monkeypatch.setenv("TERM", term)
    monkeypatch.setenv("NO_COLOR", no_color)
    master, slave = os.openpty()
    with os.fdopen(master), os.fdopen(slave, "w") as terminal:
        assert styled(terminal, "a", drafter_style("lookup")) == expected


def test_a_pipe_stays_plain_and_exact(longstride, command):
    code, out, err = longstride(*command, env={"FORCE_COLOR": "1"})
    assert (code, out) == (0, "".join(WORDS))
    assert err.startswith("Guessed by: ")
    assert "\x1b" not in err


def test_every_drafter_has_its_own_colour_that_reads_on_black_and_on_white():
    assert list(DRAFTER_COLOURS) == EngineOptions().drafter_choices()
    assert len(set(DRAFTER_COLOURS.values())) == len(DRAFTER_COLOURS)
    for number in DRAFTER_COLOURS.values():
        channels = Color.from_ansi(number).get_truecolor().normalized
        red, green, blue = (((c + 0.055) / 1.055) ** 2.4 if c else 0 for c in channels)
        luminance = 0.2126 * red + 0.7152 * green + 0.0722 * blue
        assert min((luminance + 0.05) / 0.05, 1.05 / (luminance + 0.05)) > 3.5  # WCAG's contrast ratio
