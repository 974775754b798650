"""Keeps text from a model, a file or a server from acting on the terminal, and styles it."""

import os
import sys
from typing import TextIO

_SHOWN_AS = {
    code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\n\t"
} | {ord("\r"): ""}

# From xterm's 256, which themes leave alone. Each is of middle brightness, to read on black and on white.
DRAFTER_COLOURS = {"lookup": 32, "prediction": 28, "recycle": 166, "grammar": 100, "mtp": 162, "model": 98}

DIM, UNDERLINE = "2", "4"


def printable(text: str) -> str:
    """Returns `text` with its control characters spelled out."""
    return text.translate(_SHOWN_AS)


def takes_styles(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"


def drafter_style(drafter: str) -> str:
    """Returns the style of a drafter's tokens. Under NO_COLOR, all drafters share one."""
    if os.environ.get("NO_COLOR") or drafter not in DRAFTER_COLOURS:
        return UNDERLINE
    return f"38;5;{DRAFTER_COLOURS[drafter]}"


def styled(stream: TextIO, text: str, *styles: str) -> str:
    """Makes `text` printable, and styles it if `stream` takes styles. None of them outlasts it."""
    text, codes = printable(text), ";".join(filter(None, styles))
    return f"\x1b[{codes}m{text}\x1b[0m" if text and codes and takes_styles(stream) else text


def note(text: str, *styles: str) -> None:
    """Prints a line for the person, apart from the output."""
    print(styled(sys.stderr, text, *styles), file=sys.stderr, flush=True)


def clock(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"
