"""A long job's status on standard error: a live bar on a terminal, and otherwise a line now and then."""

import sys
import time
from collections.abc import Callable

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from longstride.cli.terminal import printable

_BAR_SECONDS = 0.25
_LINE_SECONDS = 15


class StatusLine:
    def __init__(self, read: Callable[[], tuple[float, float, str]]) -> None:
        """Takes `read`, which gives how much is done, out of how much, and words to go with that."""
        self._read = read
        self._shown = 0.0
        self._live: Live | None = None

    def start(self) -> None:
        self._shown = time.monotonic()
        console = Console(stderr=True)
        if sys.stderr.isatty() and console.is_interactive:
            self._live = Live(
                self._bar(console), console=console, auto_refresh=False, transient=True, redirect_stdout=False
            )
            self._live.start(refresh=True)
            console.show_cursor()  # a killed job could not bring it back

    def stop(self) -> None:
        if self._live:
            self._live.stop()
            self._live = None

    def refresh(self) -> None:
        """Shows the status again, unless it is too soon."""
        now = time.monotonic()
        if now >= self._shown + (_BAR_SECONDS if self._live else _LINE_SECONDS):
            self._shown = now
            if self._live:
                self._live.update(self._bar(self._live.console), refresh=True)
            else:
                self.say(self._read()[2])

    def say(self, message: str) -> None:
        line = printable(message).replace("\n", " ")
        if self._live:
            self._live.console.print(Text(line), soft_wrap=True)
        else:
            print(line, file=sys.stderr, flush=True)

    def _bar(self, console: Console) -> Table:
        done, total, words = self._read()
        row = Table.grid(padding=(0, 1))
        row.width = max(console.width - 3, 1)  # or the echo of Ctrl-C would wrap, and leave the bar behind
        row.add_column(ratio=1)
        row.add_column(no_wrap=True)
        row.add_row(ProgressBar(total, done), Text(words))
        return row
