"""Shows a batch job's progress on standard error."""

import time
from pathlib import Path
from typing import Self

from longstride.batch.observer import Observer
from longstride.batch.output import Tally
from longstride.batch.survey import Survey
from longstride.cli.status_line import StatusLine
from longstride.cli.terminal import clock

_MAX_FAILURES_SHOWN = 5
_MAX_MESSAGE_CHARACTERS = 300


class BatchProgress(Observer):
    def __init__(self, output: Path, table: Path | None) -> None:
        self._output, self._table = output, table
        self._total = self._done_before = self._tokens = self._failures = 0
        self._tally = Tally()
        self._first_fault = ""
        self._started: float | None = None
        self._line = StatusLine(lambda: (self._tally.done, self._total, self._status()))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        self._line.stop()
        if error is None:
            self._line.say(self._summary())
            if self._tally.cut_short:
                self._line.say("To complete those cut short, add --retry and raise --max-tokens.")
            if self._table:
                self._line.say(f"The table is in {self._table}.")
        elif error is KeyboardInterrupt and self._tally.done:
            self._line.say(f"Stopped with {self._count()} done, in {self._output}. The same command resumes.")

    def noted(self, message: str) -> None:
        self._line.say(message)

    def surveyed(self, survey: Survey, tally: Tally) -> None:
        self._total, self._tally, self._done_before = survey.total, tally, tally.done
        self._first_fault = survey.first_fault
        if survey.header_line:
            self._line.say(f"The header is on line {survey.header_line}. What is above it is left out.")
        if survey.short_line:
            self._line.say(
                f"Line {survey.short_line} has fewer cells than the header. In such rows, the rest are taken "
                "as empty. A cell with a line break in it must be quoted."
            )
        if survey.has_system_field:
            self._line.say("The input's system field is each row's system message. --system '' ignores it.")
        if survey.unreadable:
            self._line.say(
                f"{survey.unreadable:,} of {_requests(survey.total)} cannot be read. {survey.first_fault}"
            )

    def started(self) -> None:
        self._started = time.monotonic()
        resuming = f"Resuming with {self._count()} done."
        self._line.say(resuming if self._done_before else f"Answering {_requests(self._total)}.")
        if earlier := self._tally.other_arithmetic:
            self._line.say(
                f"The arithmetic has changed since {earlier:,} of those were answered, by another release. "
                "They are kept, but this one might have answered them differently."
            )
        self._line.start()

    def advanced(self, tokens: int) -> None:
        self._tokens = tokens
        self._line.refresh()

    def failed(self, line: int, message: str) -> None:
        self._failures += 1
        if f"Line {line}: {message}" == self._first_fault:  # told of already
            return
        if self._failures <= _MAX_FAILURES_SHOWN:
            self._line.say(f"Line {line}: {message[:_MAX_MESSAGE_CHARACTERS]}")
        elif self._failures == _MAX_FAILURES_SHOWN + 1:
            self._line.say(f"More lines have failed. Their errors are in {self._output}.")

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
