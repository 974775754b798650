"""An answer's text as it grows: reasoning apart from content, and where it stops."""

from longstride.engine.request import Request
from longstride.engine.results import FinishReason
from longstride.sampling.grammar import Constraint
from longstride.text import TextStream, Tokenizer
from longstride.text.reasoning import Phase, ReasoningText


class Transcript:
    def __init__(self, request: Request, tokenizer: Tokenizer, constraint: Constraint | None) -> None:
        params = request.params
        self.content: list[str] = []  # each of the two has an entry for every token
        self.reasoning: list[str] = []
        self.reasoning_tokens = 0
        self.finish_reason: FinishReason | None = None
        self.stop_reason: str | int | None = None
        self._request = request
        self._constraint = constraint
        self._stop_tokens = frozenset(params.stop_token_ids or ())
        self._min_tokens = params.min_tokens or 0
        starts_text = request.starts_text and not params.constrained  # a grammar has judged every byte
        self._stream = TextStream(
            tokenizer, params.stop or (), starts_text=starts_text, keep=request.kept_tokens
        )
        self._reasoning_stream = TextStream(tokenizer)
        self._reasoning_text = ReasoningText(request.style.label if request.style else "")

    def add(self, token: int) -> None:
        constraint, content, reasoning = self._constraint, "", ""
        if token in self._stop_tokens:
            self.stop_reason = token
        elif (part := constraint.accept(token) if constraint else Phase.CONTENT) is Phase.CONTENT:
            content = self._stream.push(token, may_stop=len(self.content) >= self._min_tokens)
            self.stop_reason = self._stream.stopped_by
        else:
            self.reasoning_tokens += 1
            stream = self._reasoning_stream
            reasoning = self._reasoning_text.push(stream.push(token) if part else stream.flush())
        self.content.append(content)
        self.reasoning.append(reasoning)

        if self.stop_reason is not None:
            # Under a grammar, "stop" promises a whole answer. A stop string may have cut some of it off.
            cut = isinstance(self.stop_reason, str) and self._request.params.constrained
            self.finish("length" if cut or (constraint and not constraint.may_end) else "stop")
        elif constraint and constraint.must_end:
            self.finish("stop")
        elif len(self.content) == self._request.max_tokens:
            self.finish("length")

    def finish(self, reason: FinishReason) -> None:
        self.finish_reason = reason
        if self.content:
            self.content[-1] += self._stream.flush()
            self.reasoning[-1] += self._reasoning_text.push(self._reasoning_stream.flush())
