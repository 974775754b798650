"""One sample of one request: a token list, and a cursor that says how much of it is in the cache."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from longstride.cache import PageTable
from longstride.engine.picture_feed import PictureFeed
from longstride.engine.request import Request
from longstride.errors import GenerationError
from longstride.graph import Program
from longstride.sampling import Sampler
from longstride.sampling.grammar import Constraint
from longstride.sampling.sampler import NothingAllowedError


class Listener(Protocol):
    """Hears a sequence's tokens on the engine's thread, and decides where its answer ends."""

    finished: bool

    def score(self, token: int, row: int) -> None:
        """Takes the prompt's next token, and the row of logits that predicts it."""

    def add(self, token: int, row: int | None) -> None:
        """Takes the answer's next token, and advances the constraint. An inherited token has no row."""

    def finish(self) -> None:
        """Ends the answer, since no token can follow."""

    def report(self, sequence: "Sequence") -> None:
        """Called at the end of each step in which the sequence emitted."""

    def report_progress(self, sequence: "Sequence") -> None:
        """Called at the end of each step in which the sequence only read."""

    def fail(self, sequence: "Sequence", error: GenerationError) -> None: ...


class Sequence:
    def __init__(
        self,
        request: Request,
        program: Program,
        sample: int,
        constraint: Constraint | None,
        listener: Listener,
    ) -> None:
        self.request = request
        self.tokens = list(request.prompt)
        self.prompt_length = len(request.prompt)
        self.cursor = 0
        self.walked = False  # in its last pass: only then is the hidden state that a head reads in the cache
        self.table = PageTable(request.cache_salt, request.adapter)
        self.pictures: PictureFeed | None = None
        self._content = self.tokens
        if pictures := request.pictures:
            self.pictures = PictureFeed(pictures, request.cache_salt)
            self.table.grids, self._content = pictures.grids, pictures.content(self.tokens)
        self.cached_tokens: int | None = None  # set when it is first admitted
        self.cache_salt, self.prediction = request.cache_salt, request.prediction
        self.lead_in = request.lead_in
        self.constraint = constraint
        self.sampler = Sampler(program.runtime, program.vocabulary, request.params, request.prompt, sample)
        self.ended = False
        self.steps = self.drafted = 0
        self.guessed_by: dict[int, str] = {}  # by place in the answer
        self._program = program
        self._listener = listener
        self._scored = 0  # rows of the prompt
        self._inherited_guesses = 0

    @property
    def content(self) -> list[int]:
        """What the caches know its slots by: its tokens, with hashes in place of its pictures' tokens."""
        if self.pictures:
            self._content += self.tokens[len(self._content) :]
        return self._content

    @property
    def accepted(self) -> int:
        return self._inherited_guesses + len(self.guessed_by)

    @property
    def tokens_left(self) -> int:
        return self.prompt_length + self.request.max_tokens - len(self.tokens)

    @property
    def first_wanted_row(self) -> int:
        """The first position whose logits are needed. Those before it may come from the prefix cache."""
        if self.request.params.prompt_logprobs is None or len(self.tokens) > self.prompt_length:
            return len(self.tokens) - 1
        return self._scored

    def inherit(self, tokens: list[int], cached_tokens: int, steps: int, drafted: int) -> None:
        """Before it starts, takes over an unfinished answer from another engine.

        The tokens pass through the penalties, the grammar and the stops as if picked here, and the model
        reads them as prefill.
        """
        for token in tokens:
            self.sampler.accept(token)
            self._listener.add(token, None)
        self.tokens += tokens
        self._inherited_guesses = len(tokens) - steps
        self.cached_tokens, self.steps, self.drafted = cached_tokens, steps, drafted

    def score_prompt(self, row: int) -> None:
        """Takes the logits at `first_wanted_row`, which is inside the prompt."""
        self._scored += 1
        self._listener.score(self.tokens[self._scored], row)

    def emit(self, row: int, mask: NDArray[np.int32] | None) -> int | None:
        """Picks and appends the next token from a row of logits. Returns it, or None if the answer is over.

        Plain decoding and speculation both come through here, a token at a time, and it cannot tell which.
        """
        if self.request.max_tokens == 0:
            self._listener.finish()
            return None
        try:
            token = self.sampler.pick(self._program.logits, row, len(self.tokens), mask)
        except NothingAllowedError:
            if mask is None or self.constraint is None or not self.constraint.may_end:
                raise
            self._listener.finish()  # the grammar is complete, whatever min_tokens says
            return None
        self._listener.add(token, row)
        self.tokens.append(token)
        return None if self._listener.finished else token

    def report(self) -> None:
        """Has the listener send what is new, and ends the sequence if its answer is over."""
        if not self.ended:
            self._listener.report(self)
            self.ended = self._listener.finished

    def report_progress(self) -> None:
        if not self.ended:
            self._listener.report_progress(self)

    def fail(self, error: GenerationError) -> None:
        if not self.ended:
            self.ended = True
            self._listener.fail(self, error)
