"""`longstride train-head`: gives a model a multi-token-prediction head of its own."""

import signal
import time
from pathlib import Path
from typing import Annotated, Any, Self

from typer import Exit, Option

from longstride.cli import options
from longstride.cli.files import read_text


def train_head(
    *,
    model: options.Model,
    output: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            metavar="DIR",
            help="A new or empty folder for the head. [default: in the cache, where the model finds it]",
        ),
    ] = None,
    prompts: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="JSON Lines of prompts like those that it will meet. [default: the model writes its own]",
        ),
    ] = None,
    minutes: Annotated[
        float, Option(metavar="N", help="The time for the whole run, over all sittings.")
    ] = 60,
    disk: Annotated[str, Option(metavar="SIZE", help="The most that the run may keep in DIR.")] = "8GB",
    revision: options.Revision = None,
    weights: options.Weights = "auto",
    kv: options.Kv = "auto",
    threads: options.Threads = None,
) -> None:
    """Train a head that guesses a model's next tokens. If stopped, the same command resumes."""
    began = time.monotonic()
    from longstride.cli.training_progress import TrainingProgress
    from longstride.loading.options import EngineOptions
    from longstride.machine import parse_size
    from longstride.protocols.cases import read_cases
    from longstride.training.job import Job, run

    job = Job(
        model=model,
        output=output,
        options=EngineOptions(revision=revision, weights=weights, kv=kv, threads=threads, drafters="none"),
        cases=read_cases(read_text(prompts), str(prompts)) if prompts else [],
        minutes=minutes,
        disk=parse_size(disk),
    )
    with _Signals() as signals, TrainingProgress(model, output, revision) as progress:
        finished = run(job, progress, lambda: time.monotonic() - began, signals.poll)
    if not finished:
        raise KeyboardInterrupt if signals.caught == signal.SIGINT else Exit(128 + signals.caught)


class _Signals:
    """Turns the first signal into a request to save. A second acts as usual, as do those before any poll."""

    def __init__(self) -> None:
        self.caught = 0
        self._usual: dict[int, Any] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._usual.items():
            signal.signal(number, handler)

    def poll(self) -> bool:
        for number in () if self._usual else (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            self._usual[number] = signal.getsignal(number)
            if self._usual[number] != signal.SIG_IGN:  # as under nohup
                signal.signal(number, self._catch)
        return self.caught != 0

    def _catch(self, number: int, _: object) -> None:
        self.caught = number
        self.__exit__()
