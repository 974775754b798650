"""Keeps the engine busy with a batch of prompts and answers, and stores each answer as a sample."""

from dataclasses import dataclass

import numpy as np

from longstride.engine.request import Request
from longstride.engine.sequence import Sequence
from longstride.session.answer import AnswerParser
from longstride.session.events import Failure, Piece
from longstride.training.prompts import Prompts, shared_start
from longstride.training.samples import CANDIDATES, MAX_ROWS, Sample, SampleStore
from longstride.training.teacher import Teacher

_BATCH = 32  # past this, rows are no cheaper, and more answers are cut short at the end
_WHOLE_EVERY = 8  # samples, of which one keeps the opening that all share
_MIN_ROWS = 6  # for a few steps of drafting
_MAX_TRIES = 512  # at the first usable samples. None past the 256th is held out


@dataclass
class _Running:
    sequence: Sequence
    candidates: list[list[int]] | None  # for each token of an answer; None while the prompt is being written


class SampleWriter:
    def __init__(self, teacher: Teacher, prompts: Prompts, store: SampleStore, most_rows: int) -> None:
        self._teacher = teacher
        self._prompts = prompts
        self._store = store
        self._most_rows = most_rows
        self._running: dict[int, _Running] = {}  # by the sample's number
        self._written: list[tuple[int, list[int] | None]] = []  # prompts that await their answers
        self._next = store.next_number
        self._last_try = self._next + _MAX_TRIES

    def step(self) -> bool:
        """Runs a step. Returns False once the store is full, or the model plainly will not fill it."""
        for number, prompt in self._written:
            if prompt is not None:
                self._start(number, self._prompts.answering(number, prompt))
        self._written = []
        while len(self._running) < _BATCH and self._has_room() and self._has_hope():
            number, self._next = self._next, self._next + 1
            given = self._prompts.given(number)
            self._start(
                number, self._prompts.answering(number, given) if given else self._prompts.asking(number)
            )
        if not self._running:
            return False
        self._teacher.engine.step()
        return True

    def has_enough(self) -> bool:
        """Whether `finish` would leave the store usable."""
        to_come = (
            self._prompts.is_held_out(number)
            for number, running in self._running.items()
            if running.candidates and running.sequence.cursor >= running.sequence.prompt_length + _MIN_ROWS
        )
        return self._store.usable(*to_come)

    def finish(self) -> None:
        """Ends the writing, and keeps the unfinished answers as far as they go."""
        for number, running in self._running.items():
            if running.candidates:
                self._keep(number, running.sequence, running.candidates)
            self._teacher.engine.remove(running.sequence)
        self._running = {}
        self._store.save()

    def _has_room(self) -> bool:
        return self._store.rows + (len(self._running) + 1) * MAX_ROWS <= self._most_rows

    def _has_hope(self) -> bool:
        return self._next < self._last_try or self._store.usable()

    def _start(self, number: int, request: Request) -> None:
        sequence = AnswerParser(self._teacher.model, request, self._hear, index=number).sequence()
        self._running[number] = _Running(sequence, [] if request.params.logprobs else None)
        self._teacher.engine.add(sequence)

    def _hear(self, event: Piece | Failure) -> None:
        """Takes an engine event. It runs inside the step, while a finished sequence still has its pages."""
        if isinstance(event, Failure):
            raise event.error
        running = self._running[event.index]
        if running.candidates is not None:
            running.candidates += [[other.id for other in token.top] for token in event.logprobs or ()]
        if event.completion is None:
            return
        del self._running[event.index]
        if running.candidates is None:
            self._written.append((event.index, self._prompts.asked(running.sequence.tokens)))
        else:
            self._keep(event.index, running.sequence, running.candidates)

    def _keep(self, number: int, sequence: Sequence, answer: list[list[int]]) -> None:
        held_out = self._prompts.is_held_out(number)
        whole = held_out or number % _WHOLE_EVERY == 0
        opening = 0 if whole else len(shared_start(self._prompts.opening, sequence.tokens))
        first = max(0, opening - 1, sequence.cursor - MAX_ROWS)
        states = self._teacher.states(sequence, first)
        if len(states) < _MIN_ROWS:
            return
        candidates = np.full((len(sequence.tokens), CANDIDATES), -1, np.int32)
        for row, tokens in enumerate(answer, sequence.prompt_length - 1):
            candidates[row, : len(tokens)] = tokens
        rows = slice(first, first + len(states))
        self._store.add(
            Sample(number, held_out, np.array(sequence.tokens[rows], np.int32), states, candidates[rows])
        )
