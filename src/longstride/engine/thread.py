"""Steps an engine on a thread of its own, for callers on any other."""

import threading
from collections.abc import Callable
from functools import partial

from longstride.engine.inbox import Inbox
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
        # Work for between two steps.
        self._inbox: Inbox[tuple[Callable[[Sequence], None], list[Sequence]]] = Inbox()
        self._thread = threading.Thread(target=self._run, name="longstride-engine", daemon=True)
        self._thread.start()

    def start(self, sequences: list[Sequence], call: str | None = None) -> None:
        """Queues new sequences, or paused ones. They share a turn, also with others of the same `call`."""
        if threading.current_thread() is self._thread:
            raise LongstrideError("A drafter cannot call the LLM that it drafts for.")
        with self._inbox.accepting():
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
        self._inbox.close(self._thread, self._programs)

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
                self._fail([*scheduler.running, *scheduler.waiting], GenerationError.closed())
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
