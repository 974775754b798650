"""One sample of one request: a token list, and a cursor that says how much of it is in the cache."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from longstride.cache import PageTable
from longstride.engine.request import Request
from longstride.engine.results import Completion, FinishReason, Piece, Speculation, TokenSource
from longstride.engine.transcript import Transcript
from longstride.errors import GenerationError
from longstride.graph import Program
from longstride.sampling import Sampler, TokenLogprob, read_logprob
from longstride.sampling.sampler import NothingAllowedError
from longstride.speculation.drafters.prediction import count_accepted
from longstride.text import Tokenizer


@dataclass(frozen=True)
class Failure:
    index: int
    error: GenerationError


# Called on the engine's thread, so it must be quick. A sequence's last event is a Failure or a Piece with a
# completion, unless it is cancelled.
Listener = Callable[[Piece | Failure], None]


class Sequence:
    def __init__(
        self,
        request: Request,
        program: Program,
        tokenizer: Tokenizer,
        listener: Listener,
        *,
        sample: int,
        index: int,
        streaming: bool,
    ) -> None:
        params = request.params
        self.request = request
        self.tokens = list(request.prompt)
        self.prompt_length = len(request.prompt)
        self.cursor = 0
        self.walked = False  # in its last pass: only then is the hidden state that a head reads in the cache
        self.table = PageTable(request.cache_salt)
        self.cached_tokens: int | None = None  # set when it is first admitted
        self.cache_salt, self.prediction = request.cache_salt, request.prediction
        self.constraint = request.new_constraint()
        self.ended = False
        self.steps = self.drafted = 0
        self.guessed_by: dict[int, str] = {}  # by place in the answer
        self.prompt_logprobs: list[TokenLogprob | None] | None = (
            None if params.prompt_logprobs is None else [None]
        )

        self._program = program
        self._tokenizer = tokenizer
        self._listener = listener
        self._index = index
        self._streaming = streaming
        self.sampler = Sampler(program.runtime, program.vocabulary, params, request.prompt, sample)
        self._transcript = Transcript(request, tokenizer, self.constraint)
        self._logprobs: list[TokenLogprob] | None = None if params.logprobs is None else []
        self._reported = 0
        self._inherited = self._inherited_guesses = 0  # of the answer, from the engine that began it

    @property
    def accepted(self) -> int:
        return self._inherited_guesses + len(self.guessed_by)

    @property
    def tokens_left(self) -> int:
        return self.prompt_length + self.request.max_tokens - len(self.tokens)

    @property
    def first_wanted_row(self) -> int:
        """The first position whose logits are needed. Those before it may come from the prefix cache."""
        if self.prompt_logprobs is None or len(self.tokens) > self.prompt_length:
            return len(self.tokens) - 1
        return len(self.prompt_logprobs) - 1

    def inherit(self, tokens: list[int], *, cached_tokens: int, steps: int, drafted: int) -> str:
        """Before it starts, takes over an unfinished answer that another engine has reported so far.

        The tokens pass through the penalties, the grammar and the stops as if picked here, and the model
        reads them as prefill. Their logprobs are not made again. Returns the content that they released.
        """
        for token in tokens:
            self.sampler.accept(token)
            self._transcript.add(token)
        self.tokens += tokens
        self._reported = self._inherited = len(tokens)
        self._inherited_guesses = len(tokens) - steps
        self.cached_tokens, self.steps, self.drafted = cached_tokens, steps, drafted
        return "".join(self._transcript.content)

    def score_prompt(self, row: int) -> None:
        """Takes the logits at `first_wanted_row`, which is inside the prompt."""
        assert self.prompt_logprobs is not None
        token = self.tokens[len(self.prompt_logprobs)]
        self.prompt_logprobs.append(self._logprob(row, token, self.request.params.prompt_logprobs))

    def emit(self, row: int, mask: NDArray[np.int32] | None) -> int | None:
        """Picks and appends the next token from a row of logits. Returns it, or None if the answer is over.

        Plain decoding and speculation both come through here, a token at a time, and it cannot tell which.
        """
        if self.request.max_tokens == 0:
            self._transcript.finish("length")
            return None
        try:
            token = self.sampler.pick(self._program.logits, row, len(self.tokens), mask)
        except NothingAllowedError:
            if mask is None or self.constraint is None or not self.constraint.may_end:
                raise
            self._transcript.finish("stop")  # the grammar is complete, whatever min_tokens says
            return None
        logprob = None if self._logprobs is None else self._logprob(row, token, self.request.params.logprobs)
        self._transcript.add(token)
        self.tokens.append(token)
        if self._logprobs is not None and logprob is not None:
            self._logprobs.append(logprob)
        return None if self._transcript.finish_reason else token

    def report(self) -> None:
        """Tells the listener what is new, and ends the sequence if its answer is over."""
        transcript = self._transcript
        if self.ended or not (self._streaming or transcript.finish_reason):
            return
        start, self._reported = self._reported, len(transcript.content)
        completion = self._completion(transcript.finish_reason) if transcript.finish_reason else None
        self.ended = completion is not None
        text, reasoning = "".join(transcript.content[start:]), "".join(transcript.reasoning[start:])
        logprobs = None if self._logprobs is None else self._logprobs[start - self._inherited :]
        tokens = self.tokens[self.prompt_length + start :]
        sources = [
            TokenSource(transcript.content[place], transcript.reasoning[place], self.guessed_by.get(place))
            for place in (range(start, self._reported) if self._streaming else ())
        ]
        self._listener(Piece(self._index, text, reasoning, tokens, logprobs, completion, sources))

    def fail(self, error: GenerationError) -> None:
        if (
            len(self._transcript.content) > self._reported
        ):  # plain decoding would have sent these in earlier steps
            self.report()
        if not self.ended:
            self.ended = True
            self._listener(Failure(self._index, error))

    def _logprob(self, row: int, token: int, top: int | None) -> TokenLogprob:
        return read_logprob(
            self._program.runtime, self._tokenizer, self._program.logits, row, token, top or 0
        )

    def _completion(self, finish_reason: FinishReason) -> Completion:
        predicted = count_accepted(self.prediction, self.tokens[self.prompt_length :])
        return Completion(
            text="".join(self._transcript.content),
            reasoning="".join(self._transcript.reasoning) or None,
            reasoning_tokens=self._transcript.reasoning_tokens,
            token_ids=self.tokens[self.prompt_length :],
            logprobs=self._logprobs,
            finish_reason=finish_reason,
            stop_reason=self._transcript.stop_reason,
            seed=self.request.seed,
            speculation=Speculation(self.steps, self.drafted, self.accepted),
            prompt_token_ids=self.tokens[: self.prompt_length],
            prompt_logprobs=self.prompt_logprobs,
            cached_tokens=self.cached_tokens or 0,
            accepted_prediction_tokens=predicted,
            rejected_prediction_tokens=len(self.prediction) - predicted,
        )
