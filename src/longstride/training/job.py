"""One sitting of a training run: write samples for the first part of the time, and learn for the rest."""

import hashlib
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Protocol

from longstride.errors import LongstrideError, OptionError
from longstride.loading.heads import head_folder
from longstride.loading.options import EngineOptions
from longstride.loading.recording import Target, open_target
from longstride.models import trained_head
from longstride.protocols.cases import Case
from longstride.training.budget import Budget
from longstride.training.folder import HeadFolder
from longstride.training.prompts import Prompts
from longstride.training.samples import SampleStore
from longstride.training.sizes import fit_disk, shape_for
from longstride.training.teacher import Teacher, vocabulary_matrices
from longstride.training.writer import SampleWriter

_WRITING_SHARE = 0.55  # of the time
_CHECKPOINT = "checkpoint.pt"
_RECORD_SECONDS = 10
_CHECKPOINT_SECONDS = 60
_TESTING_SHARE = 0.03  # of the time spent learning


@dataclass(frozen=True, kw_only=True)
class Job:
    model: str
    output: Path | None  # None for our cache folder
    options: EngineOptions
    cases: Sequence[Case]
    minutes: float
    disk: int

    def __post_init__(self) -> None:
        if not 0 < self.minutes < math.inf:
            raise OptionError(f"minutes must be a number above 0, not {self.minutes:g}.")


class Progress(Protocol):
    def chose_folder(self, folder: Path) -> None:
        """Reports where the head will lie, for a job that names no folder."""

    def already_done(self) -> None: ...

    def started(self, budget: Budget, disk: int, resumed: bool) -> None: ...

    def wrote(self, rows: int) -> None: ...

    def learned(self, passes: float, loss: float, acceptance: Sequence[float]) -> None:
        """Reports the passes over the samples, the loss, and each draft step's acceptance as last tested."""

    def finished(self, rows: int, acceptance: Sequence[float]) -> None: ...


def run(job: Job, progress: Progress, clock: Callable[[], float], stopped: Callable[[], bool]) -> bool:
    """Trains, and returns whether the head is finished. Once `stopped` says so, it saves for another call."""
    if find_spec("torch") is None:
        raise LongstrideError("train-head needs torch. Install the train extra: pip install '.[train]'")
    before = clock()
    target = open_target(job.model, job.options, progress=True)
    fetching = clock() - before  # a download could take all the time for writing
    folder = HeadFolder(job.output or head_folder(target.weights))
    if job.output is None:
        progress.chose_folder(folder.path)
    with folder.locked():
        if config := folder.finished_head():
            trained_head.check(config, str(folder.path), target.weights)
            progress.already_done()
            return True
        return _Sitting(job, target, folder, progress, lambda: clock() - fetching, stopped).run()


class _Sitting:
    def __init__(
        self,
        job: Job,
        target: Target,
        folder: HeadFolder,
        progress: Progress,
        clock: Callable[[], float],
        stopped: Callable[[], bool],
    ) -> None:
        self._job, self._target, self._folder = job, target, folder
        self._progress, self._stopped = progress, stopped
        self._fingerprint = target.weights.fingerprint()
        prompts = hashlib.sha256(json.dumps([case.messages for case in job.cases]).encode()).hexdigest()
        spent = folder.resume({"model weights": self._fingerprint, "prompts": prompts})
        self._budget, self._recorded = Budget(60 * job.minutes, clock, spent), spent
        self._shape = shape_for(target.architecture.hidden)
        self._store = SampleStore(folder.work)
        disk, self._most_rows = fit_disk(self._shape, job.disk, folder.path, self._store.rows)
        progress.started(self._budget, disk, resumed=spent > 0)

    def run(self) -> bool:
        if not self._store.usable() or (self._writes() and not (self._folder.work / _CHECKPOINT).exists()):
            self._write()
        if self._stopped():
            return False
        from longstride.training.learning.device import explaining_a_full_gpu

        with explaining_a_full_gpu():
            return self._learn()

    def _writes(self) -> bool:
        return self._budget.spent < _WRITING_SHARE * self._budget.seconds

    def _write(self) -> None:
        teacher, store = Teacher(self._target, self._job.options), self._store
        writer = SampleWriter(teacher, Prompts(teacher.model, self._job.cases), store, self._most_rows)
        self._record()  # only now, so that a run with a bad prompt leaves nothing to be resumed
        while not self._stopped() and (self._writes() or not writer.has_enough()) and writer.step():
            self._progress.wrote(store.rows)
            if self._budget.spent > self._recorded + _RECORD_SECONDS:
                self._record()
        writer.finish()
        self._record()
        if not store.usable() and not self._stopped():
            raise LongstrideError(
                f"{self._job.model} wrote too little to train and test a head on: it ends its texts at once, "
                f"or its context of {teacher.model.context} tokens or its chat template refuses them. "
                f"Delete {self._folder.work}, and try with other --prompts."
            )

    def _learn(self) -> bool:
        from longstride.training.learning.trainer import Trainer

        budget, checkpoint = self._budget, self._folder.work / _CHECKPOINT
        trainer = Trainer(
            self._shape, vocabulary_matrices(self._target), self._store, self._job.options.threads
        )
        if checkpoint.exists():
            trainer.load(checkpoint)
        acceptance: list[float] = []
        next_test = testing = stepping = 0.0
        began, done_before = budget.spent, trainer.done
        while not self._stopped():
            now, end = budget.spent, budget.seconds - 2 * (testing + stepping)  # leaves time to finish
            if (now >= end and trainer.steps) or trainer.done == 1:
                break
            trainer.step(done_before + (1 - done_before) * (now - began) / max(end - began, 1e-9))
            stepping = max(0.9 * stepping, budget.spent - now)
            if (now := budget.spent) >= next_test and now + testing < end:
                acceptance = trainer.test()
                testing = budget.spent - now
                next_test = now + testing / _TESTING_SHARE
            if now > self._recorded + _CHECKPOINT_SECONDS:
                trainer.save(checkpoint)
                self._record()
            self._progress.learned(trainer.passes, trainer.loss, acceptance)
        else:
            trainer.save(checkpoint)
            self._record()
            return False

        acceptance = trainer.test()
        config = trained_head.describe(
            self._shape, len(trainer.shortlist), self._job.model, self._fingerprint
        )
        facts = {"minutes": round(budget.spent / 60, 1), "tokens": self._store.rows, "acceptance": acceptance}
        self._folder.publish(trainer.export(), config | {"training": facts})
        self._progress.finished(self._store.rows, acceptance)
        return True

    def _record(self) -> None:
        self._recorded = self._budget.spent
        self._folder.record(self._recorded)
