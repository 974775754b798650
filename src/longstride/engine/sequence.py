"""One sample of one request: a token list, and a cursor that says how much of it is in the cache."""

from collections.abc import Callable
from dataclasses import dataclass

from longstride.cache import PageTable
from longstride.engine.results import Completion, FinishReason, Piece, Speculation
from longstride.errors import GenerationError
from longstride.graph import Program
from longstride.sampling import Picker, SamplingParams, TokenLogprob, read_logprob
from longstride.text import TextStream, Tokenizer


@dataclass(frozen=True)
class Request:
    """A prompt that has been checked, and its parameters with every default filled in."""

    prompt: list[int]
    params: SamplingParams
    seed: int
    max_tokens: int  # cut to the room in the context
    starts_text: bool = False  # the answer opens a text, as in a chat, rather than continuing the prompt
    cache_salt: str | None = None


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
        self.table = PageTable(request.cache_salt)
        self.cached_tokens: int | None = None  # set when it is first admitted
        self.ended = False
        self.steps = self.drafted = self.accepted = 0
        self.prompt_logprobs: list[TokenLogprob | None] | None = (
            None if params.prompt_logprobs is None else [None]
        )

        self._program = program
        self._tokenizer = tokenizer
        self._listener = listener
        self._index = index
        self._streaming = streaming
        self._picker = Picker(program.runtime, program.vocabulary, params, request.prompt, sample)
        self._stream = TextStream(tokenizer, params.stop or (), starts_text=request.starts_text)
        self._stop_tokens = frozenset(params.stop_token_ids or ())
        self._min_length = self.prompt_length + (params.min_tokens or 0)
        self._max_length = self.prompt_length + request.max_tokens
        self._texts: list[str] = []  # one for each generated token
        self._logprobs: list[TokenLogprob] | None = None if params.logprobs is None else []
        self._finish_reason: FinishReason | None = None
        self._stop_reason: str | int | None = None
        self._reported = 0

    @property
    def tokens_left(self) -> int:
        return self._max_length - len(self.tokens)

    @property
    def first_wanted_row(self) -> int:
        """The first position whose logits are needed. Those before it may come from the prefix cache."""
        return len(self.tokens if self.prompt_logprobs is None or self._texts else self.prompt_logprobs) - 1

    def score_prompt(self, row: int) -> None:
        """Takes the logits at `first_wanted_row`, which is inside the prompt."""
        assert self.prompt_logprobs is not None
        token = self.tokens[len(self.prompt_logprobs)]
        self.prompt_logprobs.append(self._logprob(row, token, self.request.params.prompt_logprobs))

    def emit(self, row: int) -> int | None:
        """Picks and appends the next token from a row of logits. Returns it, or None if the answer is over.

        Plain decoding and speculation both come through here, a token at a time, and it cannot tell which.
        """
        if len(self.tokens) == self._max_length:  # max_tokens is 0
            self._finish_reason = "length"
            return None
        token = self._picker.pick(self._program.logits, row, len(self.tokens))
        if self._logprobs is not None:
            self._logprobs.append(self._logprob(row, token, self.request.params.logprobs))
        self.tokens.append(token)
        if token in self._stop_tokens:
            self._texts.append("")
            self._stop_reason = token
        else:
            self._texts.append(self._stream.push(token, may_stop=len(self.tokens) > self._min_length))
            self._stop_reason = self._stream.stopped_by
        if self._stop_reason is None and len(self.tokens) < self._max_length:
            return token
        self._finish_reason = "length" if self._stop_reason is None else "stop"
        self._texts[-1] += self._stream.flush()
        return None

    def report(self) -> None:
        """Tells the listener what is new, and ends the sequence if its answer is over."""
        if self.ended or not (self._streaming or self._finish_reason):
            return
        start, self._reported = self._reported, len(self._texts)
        completion = self._completion(self._finish_reason) if self._finish_reason else None
        self.ended = completion is not None
        logprobs = None if self._logprobs is None else self._logprobs[start:]
        tokens = self.tokens[self.prompt_length + start :]
        self._listener(Piece(self._index, "".join(self._texts[start:]), tokens, logprobs, completion))

    def fail(self, error: GenerationError) -> None:
        if len(self._texts) > self._reported:  # plain decoding would have sent these in earlier steps
            self.report()
        if not self.ended:
            self.ended = True
            self._listener(Failure(self._index, error))

    def _logprob(self, row: int, token: int, top: int | None) -> TokenLogprob:
        return read_logprob(
            self._program.runtime, self._tokenizer, self._program.logits, row, token, top or 0
        )

    def _completion(self, finish_reason: FinishReason) -> Completion:
        return Completion(
            text="".join(self._texts),
            token_ids=self.tokens[self.prompt_length :],
            logprobs=self._logprobs,
            finish_reason=finish_reason,
            stop_reason=self._stop_reason,
            seed=self.request.seed,
            speculation=Speculation(self.steps, self.drafted, self.accepted),
            prompt_token_ids=self.tokens[: self.prompt_length],
            prompt_logprobs=self.prompt_logprobs,
            cached_tokens=self.cached_tokens or 0,
        )
