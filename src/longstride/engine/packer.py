"""Runs an encoder on a thread of its own. Whole inputs, of any number of requests, share passes unpadded."""

import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from longstride.engine.inbox import Inbox
from longstride.errors import GenerationError
from longstride.graph import Program, Span


class Input(NamedTuple):
    """One text or pair, as the model reads it."""

    parts: tuple[NDArray[np.int32], ...]  # of its tokens, so that all of a query's pairs can share the query
    first_type_tokens: int  # the others have type 1
    unpooled_tokens: int = 0  # at its start

    @property
    def length(self) -> int:
        return sum(map(len, self.parts))

    def tokens(self) -> NDArray[np.int32]:
        return np.concatenate(self.parts)


@dataclass(eq=False)
class _Job:
    inputs: Sequence[Input]
    results: NDArray[np.float32]
    future: Future[NDArray[np.float32]] = field(default_factory=Future)
    taken: int = 0


class Packer:
    """Jobs take turns, an input at a time, so a short request never waits for the end of a long one."""

    def __init__(
        self, program: Program, rows: int, describe: Callable[[Input], Mapping[str, NDArray[np.generic]]]
    ) -> None:
        """A pass holds `rows`, or one longer input. `describe` gives an input's rows, by name."""
        self._program, self._rows, self._describe = program, rows, describe
        self._output = program.outputs["result"].array()
        self._inbox: Inbox[_Job] = Inbox()
        self._jobs: deque[_Job] = deque()
        self.passes = self.tokens = self.running = 0
        self._thread = threading.Thread(target=self._run, name="longstride-encoder", daemon=True)
        self._thread.start()

    @property
    def waiting(self) -> int:
        """The inputs that have yet to run."""
        return sum(len(job.inputs) - job.taken for job in list(self._jobs))

    def submit(self, inputs: Sequence[Input]) -> Future[NDArray[np.float32]]:
        """Gives a row of results for each input. Cancelling the future drops those that have not run."""
        job = _Job(inputs, np.empty((len(inputs), self._output.shape[1]), np.float32))
        with self._inbox.accepting():
            if inputs:
                self._inbox.put(job)
            else:
                job.future.set_result(job.results)
        return job.future

    def close(self) -> None:
        """Stops at once, even in the middle of a pass. Unfinished jobs fail."""
        self._inbox.close(self._thread, [self._program])

    def _run(self) -> None:
        while self._admit():
            self._step()
        for job in self._jobs:
            _end(job, GenerationError.closed())
        self._jobs.clear()

    def _admit(self) -> bool:
        """Takes in new jobs, and waits for one if there are none. False once the packer has been closed."""
        while not (self._jobs and self._inbox.empty()):
            if (job := self._inbox.get()) is None:
                return False
            self._jobs.append(job)
        return True

    def _step(self) -> None:
        places = self._fill()
        self.running = len(places)
        try:
            if places:
                self._forward(places)
        except BaseException as error:  # this pass's jobs are lost, but not the thread
            for job, _ in places:
                _end(job, GenerationError.wrapping(error))
        self.running = 0

    def _fill(self) -> list[tuple[_Job, int]]:
        """Chooses a pass's inputs. The first that does not fit leads the next pass."""
        places: list[tuple[_Job, int]] = []
        room = self._rows
        while self._jobs:
            job = self._jobs[0]
            if not job.future.done():
                room -= job.inputs[job.taken].length
                if places and room < 0:
                    break
                places.append((job, job.taken))
                job.taken += 1
                if job.taken < len(job.inputs):
                    self._jobs.append(job)
            self._jobs.popleft()
        return places

    def _forward(self, places: list[tuple[_Job, int]]) -> None:
        inputs = [job.inputs[index] for job, index in places]
        described = [self._describe(each) for each in inputs]
        rows = {name: np.concatenate([d[name] for d in described], dtype=np.float32) for name in described[0]}
        spans = [Span(each.tokens().tolist(), each.length, (), (), 1) for each in inputs]
        if not self._program.run(spans, rows):
            raise GenerationError.closed()
        self.passes += 1
        self.tokens += sum(span.chain for span in spans)
        for (job, index), result in zip(places, self._output, strict=False):
            job.results[index] = result
            if not np.isfinite(result).all():
                _end(job, GenerationError(f"The model's numbers overflowed on input {index}."))
            elif index == len(job.inputs) - 1:
                _end(job, None)


def _end(job: _Job, error: GenerationError | None) -> None:
    with suppress(InvalidStateError):  # it has been cancelled, or has failed already
        if error:
            job.future.set_exception(error)
        else:
            job.future.set_result(job.results)
