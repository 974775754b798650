"""Steps an engine on a thread of its own, for callers on any other."""

import os
import threading
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue

from longstride.engine.sequence import Sequence
from longstride.engine.step import Engine
from longstride.errors import GenerationError, LongstrideError
from longstride.graph import Program


class EngineThread:
    def __init__(self, engine: Engine, programs: list[Program], after_step: Callable[[], None]) -> None:
        """`after_step` runs on the engine's thread, once listeners have heard all of a step's events."""
        self._programs = programs
        self.engine = engine
        self._after_step = after_step
        # Work for between two steps; None stops the thread. A SimpleQueue may be fed from a finaliser.
        self._inbox: SimpleQueue[tuple[Callable[[Sequence], None], list[Sequence]] | None] = SimpleQueue()
        self._closing = threading.RLock()  # nothing may join the inbox behind the None
        self._closed = False
        self._process = os.getpid()
        self._thread = threading.Thread(target=self._run, name="longstride-engine", daemon=True)
        self._thread.start()

    def start(self, sequences: list[Sequence], call: str | None = None) -> None:
        """Queues new sequences, or paused ones. They share a turn, also with others of the same `call`."""
        if os.getpid() != self._process:
            raise LongstrideError("An LLM cannot be used after a fork. Create one in each process.")
        if threading.current_thread() is self._thread:
            raise LongstrideError("A drafter cannot call the LLM that it drafts for.")
        with self._closing:
            if self._closed:
                raise LongstrideError("This LLM is closed.", code="closed")
            self._inbox.put((partial(self._queue, call or object()), sequences))

    def pause(self, sequences: list[Sequence]) -> None:
        """Frees their places and pages before the next step, as preemption does, until they are started."""
        self._inbox.put((self.engine.scheduler.remove, sequences))

    def cancel(self, sequences: list[Sequence]) -> None:
        """Frees them before the next step. Those that have ended are left alone."""
        if unfinished := [sequence for sequence in sequences if not sequence.ended]:
            self._inbox.put((self.engine.remove, unfinished))

    def close(self) -> None:
        """Stops at once, even in the middle of a pass. Unfinished sequences fail."""
        if os.getpid() != self._process:
            return
        with self._closing:
            self._closed = True
            self._inbox.put(None)
        for program in self._programs:
            program.abandon()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self) -> None:
        engine, scheduler = self.engine, self.engine.scheduler
        while True:
            if engine.busy and self._inbox.empty():
                try:
                    engine.step()
                except BaseException as error:  # the step's sequences are lost, but not the engine
                    self._fail([*(scheduler.running or scheduler.waiting)], GenerationError.wrapping(error))
                self._after_step()
            elif (message := self._inbox.get()) is not None:
                action, sequences = message
                for sequence in sequences:
                    action(sequence)
            else:
                closed = GenerationError("The LLM was closed.", "closed")
                self._fail([*scheduler.running, *scheduler.waiting], closed)
                self._after_step()
                engine.close()
                return

    def _queue(self, call: object, sequence: Sequence) -> None:
        if not sequence.ended:  # it may have finished before its pause took effect
            self.engine.add(sequence, call)

    def _fail(self, sequences: list[Sequence], error: GenerationError) -> None:
        for sequence in sequences:
            sequence.fail(error)
            self.engine.remove(sequence)
