"""The only place where an answer is parsed: its reasoning, its stops, its calls and why it ended.

This runs on the engine's thread, a token at a time, since a stop string must end the walk down a draft.
"""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from hashlib import sha256

from longstride.engine.request import Request
from longstride.engine.sequence import Sequence
from longstride.errors import GenerationError
from longstride.loading.model import Model
from longstride.sampling import TokenLogprob, read_logprob
from longstride.sampling.logprobs import count_characters, described
from longstride.session.events import Completion, Failure, FinishReason, Piece, Speculation, TokenSource
from longstride.speculation.drafters.prediction import count_accepted
from longstride.text import TextStream
from longstride.text.infill import IndentLimit
from longstride.text.parts import Part, Reasoning, Text, ToolCall, join_parts, text_of
from longstride.text.reasoning import Phase, ReasoningText

Send = Callable[[Piece | Failure], None]  # called on the engine's thread, so it must be quick


class AnswerParser:
    """Turns one sequence's tokens into pieces. It is that sequence's listener."""

    def __init__(
        self,
        model: Model,
        request: Request,
        send: Send,
        *,
        index: int = 0,
        query_id: str = "",
        progress: bool = False,
    ) -> None:
        params, tokenizer, form = request.params, model.tokenizer, model.tool_format
        self.finished = False
        self._model, self._request, self._send = model, request, send
        self._index, self._query_id, self._reports_progress = index, query_id, progress
        self.constraint = request.new_constraint()
        self._stop_tokens = frozenset(params.stop_token_ids or ())
        self._stop_reason: str | int | None = None
        self._stream = TextStream(
            tokenizer,
            params.stop or (),
            starts_text=request.starts_text and not params.constrained,  # a grammar has judged every byte
            keep=form.kept_tokens() if request.tools else None,
        )
        self._indent_limit = IndentLimit(request.min_indent) if request.min_indent else None
        self._reasoning_stream = TextStream(tokenizer)
        self._reasoning_text = ReasoningText(request.style.label if request.style else "")
        json_answer = params.json_schema is not None
        self._tool_parser = form.parser(request.tools, json_answer=json_answer) if request.tools else None
        self._content: list[str] = []  # this and the next have an entry for every token
        self._reasoning: list[str] = []
        self._reasoning_tokens = 0
        self._logprobs: list[TokenLogprob] = []
        self._prompt_logprobs: list[TokenLogprob] = []  # from the prompt's second token on
        self._parts: list[Part] = []  # all that has been sent
        self._sent_tokens = self._sent_logprobs = 0
        self._first_token_time: float | None = None

    def sequence(self, sample: int = 0) -> Sequence:
        """The sequence whose tokens this parses, for the engine."""
        return Sequence(self._request, self._model.program, sample, self.constraint, self)

    def resume(self, sequence: Sequence, earlier: Piece) -> None:
        """Before it starts, takes over an answer of which another engine has sent `earlier`."""
        counts = earlier.speculation
        sequence.inherit(earlier.token_ids, earlier.cached_tokens, counts.steps, counts.drafted)
        self._new_parts()  # which the reader has had
        self._parts, self._logprobs = list(earlier.parts), list(earlier.logprobs or ())
        self._sent_logprobs = len(self._logprobs)
        self._first_token_time = time.perf_counter() - earlier.decode_seconds

    def score(self, token: int, row: int) -> None:
        self._prompt_logprobs.append(self._logprob(token, row, self._request.params.prompt_logprobs))

    def add(self, token: int, row: int | None) -> None:
        params, constraint, content, reasoning = self._request.params, self.constraint, "", ""
        logprob = (
            None if row is None or params.logprobs is None else self._logprob(token, row, params.logprobs)
        )
        if token in self._stop_tokens:
            self._stop_reason = token
        else:
            earlier = constraint.held if constraint else ()
            part = constraint.accept(token) if constraint else Phase.CONTENT
            settled = (*earlier, token)[: len(earlier) + 1 - len(constraint.held if constraint else ())]
            if part is Phase.CONTENT:
                may_stop = len(self._content) >= (params.min_tokens or 0)
                content = "".join([self._stream.push(each, may_stop=may_stop) for each in settled])
                self._stop_reason = self._stream.stopped_by
            else:
                reasoning = self._reasoned(settled if part else earlier, at_marker=not part)
        self._content.append(self._within_indent(content))
        self._reasoning.append(reasoning)
        self._logprobs += [logprob] if logprob else []
        is_full = len(self._content) == self._request.max_tokens
        has_dedented = self._indent_limit is not None and self._indent_limit.reached
        if self._stop_reason is not None or is_full or has_dedented or (constraint and constraint.must_end):
            self.finish()

    def finish(self) -> None:
        self.finished = True
        if self._content:
            self._content[-1] += self._within_indent(self._stream.flush())
            self._reasoning[-1] += self._reasoned(self.constraint.held if self.constraint else ())
            self._reasoning[-1] += self._reasoning_text.push(self._reasoning_stream.flush())

    def _within_indent(self, text: str) -> str:
        return self._indent_limit.push(text) if self._indent_limit else text

    def _reasoned(self, tokens: tuple[int, ...], *, at_marker: bool = False) -> str:
        """The text that some tokens of reasoning add, and the marker after them if there is one."""
        stream = self._reasoning_stream
        self._reasoning_tokens += len(tokens) + at_marker
        return self._reasoning_text.push(
            "".join(map(stream.push, tokens)) + (stream.flush() if at_marker else "")
        )

    def report(self, sequence: Sequence) -> None:
        now, start, parts = time.perf_counter(), self._sent_tokens, self._new_parts()
        if self._first_token_time is None:
            self._first_token_time = now
            parts = join_parts([*self._echo(), *parts])
        self._parts += parts
        logprobs, self._sent_logprobs = self._logprobs[self._sent_logprobs :], len(self._logprobs)
        speculation = Speculation(sequence.steps, sequence.drafted, sequence.accepted)
        piece = Piece(
            self._index,
            parts,
            sequence.tokens[sequence.prompt_length + start :],
            None if self._request.params.logprobs is None else logprobs,
            self._completion(sequence, speculation) if self.finished else None,
            [
                TokenSource(self._content[place], self._reasoning[place], sequence.guessed_by.get(place))
                for place in range(start, len(self._content))
            ],
            speculation,
            sequence.cached_tokens or 0,
            now - self._first_token_time,
        )
        self._send(piece)

    def report_progress(self, sequence: Sequence) -> None:
        """Sends how much of the prompt has been read. Reading again after a pause is not news."""
        if self._reports_progress and not self._content:
            logprobs: list[TokenLogprob] | None = None if self._request.params.logprobs is None else []
            counts = Speculation(0, 0, 0), sequence.cached_tokens or 0, 0.0
            self._send(Piece(self._index, [], [], logprobs, None, [], *counts, prompt_read=sequence.cursor))

    def fail(self, sequence: Sequence, error: GenerationError) -> None:
        if len(self._content) > self._sent_tokens:  # plain decoding would have sent these in earlier steps
            self.report(sequence)
            if self.finished:
                return
        self._send(Failure(self._index, error))

    def _new_parts(self) -> list[Part]:
        """What the tokens that have not been sent add. Reasoning always comes before content."""
        start, self._sent_tokens = self._sent_tokens, len(self._content)
        reasoning, text = "".join(self._reasoning[start:]), "".join(self._content[start:])
        parts: list[Part] = [Reasoning(reasoning)] if reasoning else []
        if (parser := self._tool_parser) is None:
            return [*parts, Text(text)] if text else parts
        found = join_parts(parser.push(text) + (parser.flush() if self.finished else []))
        return parts + [self._with_id(part) if isinstance(part, ToolCall) else part for part in found]

    def _with_id(self, call: ToolCall) -> ToolCall:
        """A call's id is derived from its number, so that another engine would give it the same.

        An id that the model wrote goes at its end, so that a history can show the call as it was written.
        """
        digest = sha256(f"{self._query_id} {self._index} {call.id}".encode()).hexdigest()
        _, joint, own_id = call.id.partition("_")
        return replace(call, id=f"call_{digest[:24]}{joint}{own_id}")

    def _finish_reason(self, calls: list[ToolCall]) -> FinishReason:
        """Under a grammar, anything but "length" promises a whole answer."""
        constraint, stop = self.constraint, self._stop_reason
        if stop is None:
            is_cut = len(self._content) == self._request.max_tokens and not (
                constraint and constraint.must_end
            )
        elif isinstance(stop, str) and self._request.params.constrained:
            is_cut = True  # the stop string was part of what the grammar allowed, and is left out
        else:
            is_cut = constraint is not None and not constraint.may_end
        if is_cut or not all(call.complete for call in calls):
            return "length"
        return "tool_calls" if calls else "stop"

    def _completion(self, sequence: Sequence, speculation: Speculation) -> Completion:
        request, parts = self._request, join_parts(self._parts)
        tokens = sequence.tokens[sequence.prompt_length :]
        calls = [part for part in parts if isinstance(part, ToolCall)]
        predicted = count_accepted(request.prediction, tokens)
        return Completion(
            text=text_of(parts, Text),
            reasoning=text_of(parts, Reasoning) or None,
            tool_calls=calls,
            parts=parts,
            reasoning_tokens=self._reasoning_tokens,
            token_ids=tokens,
            logprobs=None if request.params.logprobs is None else self._logprobs,
            finish_reason=self._finish_reason(calls),
            stop_reason=self._stop_reason,
            seed=request.seed,
            speculation=speculation,
            prompt_token_ids=list(request.prompt),
            prompt_logprobs=None
            if request.params.prompt_logprobs is None or request.echo is not None
            else [None, *self._prompt_logprobs],
            cached_tokens=sequence.cached_tokens or 0,
            accepted_prediction_tokens=predicted,
            rejected_prediction_tokens=len(request.prediction) - predicted,
        )

    def _echo(self) -> list[Part]:
        """The prompt's text, if the answer is to open with it. Its logprobs then go before the answer's."""
        request, tokenizer = self._request, self._model.tokenizer
        if request.echo is not None and request.params.prompt_logprobs is not None:
            scored = [described(tokenizer, request.prompt[0], math.nan), *self._prompt_logprobs]
            lengths = [count_characters(token.data) for token in scored]
            excess = sum(lengths) - len(request.echo)  # a BOS or a space that the tokenizer put first
            for place, length in enumerate(lengths):
                scored[place] = replace(scored[place], characters=length - min(length, max(excess, 0)))
                excess -= length
            self._logprobs[:0] = scored
        return [Text(request.echo)] if request.echo else []

    def _logprob(self, token: int, row: int, top: int | None) -> TokenLogprob:
        program = self._model.program
        return read_logprob(program.runtime, self._model.tokenizer, program.logits, row, token, top or 0)
