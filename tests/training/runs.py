"""Training runs in this process, by a clock that ticks once for each step of the engine or the trainer."""

import json
import math

import torch

from longstride.loading.options import EngineOptions
from longstride.protocols.cases import read_cases
from longstride.training.job import Job, run
from tests.support.trained_heads import one_thread


def shorten_samples(monkeypatch):
    monkeypatch.setattr("longstride.training.prompts._PROMPT_TOKENS", 6)
    monkeypatch.setattr("longstride.training.prompts._ANSWER_TOKENS", 32)
    monkeypatch.setattr("longstride.training.learning.trainer._BATCH_ROWS", 256)
    monkeypatch.setattr("longstride.training.learning.trainer._RATE", 5e-3)


def repeat_exactly(monkeypatch):
    """A GPU's sums vary between runs, and so may a precision that is chosen by timing."""
    trainer = "longstride.training.learning.trainer"
    monkeypatch.setattr(f"{trainer}.choose_device", lambda: torch.device("cpu"))
    monkeypatch.setattr(f"{trainer}.autocast", lambda _: torch.autocast("cpu", enabled=False))


class Sitting:
    """It stops at tick `stop_at`, and calls `each_tick` with itself before every step."""

    def __init__(
        self, model, output, ticks, *, stop_at=math.inf, prompts=(), disk=10**9, each_tick=None, **options
    ):
        self.now, self.rows, self.losses, self.ending = 0, 0, [], None
        self._stop_at, self._each_tick = stop_at, each_tick
        lines = "\n".join(json.dumps({"prompt": prompt}) for prompt in prompts)
        job = Job(
            model=str(model),
            output=output,
            options=EngineOptions(threads=1, drafters="none", **options),
            cases=read_cases(lines, "prompts.jsonl") if prompts else [],
            minutes=ticks / 60,
            disk=disk,
        )
        with one_thread():
            self.ended = run(job, self, lambda: self.now, self._poll)

    def _poll(self):
        self.now += 1
        if self._each_tick:
            self._each_tick(self)
        return self.now >= self._stop_at

    def chose_folder(self, folder):
        self.folder = folder

    def already_done(self):
        self.ending = "already done"

    def started(self, budget, disk, resumed):
        self.budget, self.resumed = budget, resumed

    def wrote(self, rows):
        self.rows = rows

    def learned(self, passes, loss, acceptance):
        self.losses.append(loss)

    def finished(self, rows, acceptance):
        self.rows, self.ending = rows, acceptance


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
