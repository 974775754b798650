"""Shows a training run's progress on standard error."""

import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

from longstride.cli.status_line import StatusLine
from longstride.cli.terminal import clock
from longstride.machine import format_size
from longstride.training.budget import Budget


class TrainingProgress:
    def __init__(self, model: str, output: Path | None, revision: str | None = None) -> None:
        self._output, self._is_cached = output, output is None
        command = ["longstride", "run", model, *(["--revision", revision] if revision else [])]
        if output is not None:
            command += ["--draft", f"./{output}" if str(output) in ("auto", "none") else str(output)]
        self._usage = f"Use it with: {shlex.join(command)}"
        self._budget: Budget | None = None  # while a run is under way
        self._doing = "starting"
        self._line = StatusLine(self._status)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        self._line.stop()
        if self._budget and error in (None, KeyboardInterrupt):
            self._line.say(f"Stopped after {clock(self._budget.spent)}. The same command resumes.")

    def chose_folder(self, folder: Path) -> None:
        self._output = folder

    def already_done(self) -> None:
        advice = "delete it" if self._is_cached else "choose another folder"
        self._line.say(f"{self._output} already holds a head for this model. To train anew, {advice}.")

    def started(self, budget: Budget, disk: int, resumed: bool) -> None:
        self._budget = budget
        time = f"Resuming at {clock(budget.spent)} of" if resumed else "Training for"
        self._line.say(f"{time} {clock(budget.seconds)}, with at most {format_size(disk)} in {self._output}.")
        self._line.start()

    def wrote(self, rows: int) -> None:
        self._doing = f"writing samples, {rows:,} tokens"
        self._refresh()

    def learned(self, passes: float, loss: float, acceptance: Sequence[float]) -> None:
        self._doing = f"pass {passes:.1f}, loss {loss:.2f}"
        if acceptance:
            self._doing += f", held-out acceptance {_shares(acceptance)}"
        self._refresh()

    def finished(self, rows: int, acceptance: Sequence[float]) -> None:
        assert self._budget is not None
        self._line.stop()
        self._line.say(
            f"Wrote {self._output} in {clock(self._budget.spent)}, from {rows:,} tokens. "
            f"Held-out acceptance, by draft step: {_shares(acceptance)}."
        )
        self._line.say(self._usage)
        self._budget = None

    def _refresh(self) -> None:
        with suppress(OSError):  # a terminal that has hung up must not keep the work from being saved
            self._line.refresh()

    def _status(self) -> tuple[float, float, str]:
        assert self._budget is not None
        spent, seconds = self._budget.spent, self._budget.seconds
        return spent, seconds, f"{clock(max(seconds - spent, 0))} left, {self._doing}"


def _shares(acceptance: Sequence[float]) -> str:
    return " ".join(f"{share:.0%}" for share in acceptance)
