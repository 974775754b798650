"""Tells of a batch job on standard error: a live bar on a terminal, and otherwise a line now and then."""

import sys
import time
from typing import Self

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from longstride.batch.job import Survey
from longstride.batch.output import Tally
from longstride.cli.terminal import clock, printable

_BAR_SECONDS = 0.25
_LINE_SECONDS = 15
_MOST_FAILURES_SHOWN = 5
_MOST_MESSAGE_CHARACTERS = 300


class BatchProgress:
    def __init__(self, output: str) -> None:
        self._output = output
        self._total = self._done_before = self._tokens = self._failures = 0
        self._tally = Tally()
        self._first_fault = ""
        self._started: float | None = None
        self._shown = 0.0
        self._live: Live | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if self._live:
            self._live.stop()
            self._live = None
        if error is None:
            self._say(self._summary())
        elif error is KeyboardInterrupt and self._tally.done:
            self._say(f"Stopped with {self._count()} done, in {self._output}. The same command resumes.")

    def surveyed(self, survey: Survey, tally: Tally) -> None:
        self._total, self._tally, self._done_before = survey.total, tally, tally.done
        self._first_fault = survey.first_fault
        if survey.unreadable:
            self._say(
                f"{survey.unreadable:,} of {_requests(survey.total)} cannot be read. {survey.first_fault}"
            )

    def started(self) -> None:
        self._started = self._shown = time.monotonic()
        resuming = f"Resuming with {self._count()} done."
        self._say(resuming if self._done_before else f"Answering {_requests(self._total)}.")
        console = Console(stderr=True)
        if sys.stderr.isatty() and console.is_interactive:
            self._live = Live(
                self._bar(console), console=console, auto_refresh=False, transient=True, redirect_stdout=False
            )
            self._live.start(refresh=True)
            console.show_cursor()  # a killed job could not bring it back

    def advanced(self, tokens: int) -> None:
        self._tokens, now = tokens, time.monotonic()
        if now >= self._shown + (_BAR_SECONDS if self._live else _LINE_SECONDS):
            self._shown = now
            if self._live:
                self._live.update(self._bar(self._live.console), refresh=True)
            else:
                self._say(self._status())

    def failed(self, line: int, message: str) -> None:
        self._failures += 1
        if f"Line {line}: {message}" == self._first_fault:  # told of already
            return
        if self._failures <= _MOST_FAILURES_SHOWN:
            self._say(f"Line {line}: {message[:_MOST_MESSAGE_CHARACTERS]}")
        elif self._failures == _MOST_FAILURES_SHOWN + 1:
            self._say(f"More lines have failed. Their errors are in {self._output}.")

    def _say(self, message: str) -> None:
        line = printable(message).replace("\n", " ")
        if self._live:
            self._live.console.print(Text(line), soft_wrap=True)
        else:
            print(line, file=sys.stderr, flush=True)

    def _bar(self, console: Console) -> Table:
        row = Table.grid(padding=(0, 1))
        row.width = max(console.width - 3, 1)  # or the echo of Ctrl-C would wrap, and leave the bar behind
        row.add_column(ratio=1)
        row.add_column(no_wrap=True)
        row.add_row(ProgressBar(self._total, self._tally.done), Text(self._status()))
        return row

    def _status(self) -> str:
        tally, seconds = self._tally, self._seconds()
        parts = [self._count()]
        if tally.failed:
            parts.append(f"{tally.failed:,} failed")
        if answered := tally.done - self._done_before - self._failures:  # a failure takes no time
            parts.append(f"{clock((self._total - tally.done) * seconds / answered)} left")
        parts.append(f"{self._tokens / seconds:,.0f} tokens/s")  # last, as a narrow screen cuts the end
        return ", ".join(parts)

    def _summary(self) -> str:
        tally = self._tally
        parts = [f"{tally.done - tally.failed:,} answered"]
        if tally.cut_short:
            parts[0] += f" ({tally.cut_short:,} cut short by the token limit)"
        if tally.failed:
            parts.append(f"{tally.failed:,} failed")
        if self._started is None:
            return f"{self._output} is already complete: {', '.join(parts)}."
        speed = f"{clock(self._seconds())} at {self._tokens / self._seconds():,.0f} tokens/s"
        return f"Wrote {self._output} in {speed}: {', '.join(parts)}."

    def _count(self) -> str:
        return f"{self._tally.done:,} of {self._total:,}"

    def _seconds(self) -> float:
        return max(time.monotonic() - (self._started or 0), 1e-6)


def _requests(count: int) -> str:
    return "1 request" if count == 1 else f"{count:,} requests"
