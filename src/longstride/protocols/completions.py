"""OpenAI's text completions."""

from collections.abc import Sequence
from itertools import accumulate
from math import isnan
from typing import Annotated, ClassVar

from pydantic import BeforeValidator, PlainValidator

from longstride.errors import FieldError
from longstride.protocols.choices import ChoicesBody, ChoicesReply, StreamOptions
from longstride.protocols.fields import Json
from longstride.protocols.generation import TokenCount, TopLogprobs
from longstride.sampling import TokenLogprob
from longstride.session.events import Completion, Piece, Started
from longstride.session.query import Infill, Prompt, Query, RawText


def _is_prompt(value: object) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and all(type(item) is int for item in value))


def _prompts(value: object) -> object:
    if _is_prompt(value):
        return [value]
    if isinstance(value, list) and all(map(_is_prompt, value)):
        return value
    raise ValueError("should be a string, a list of token ids, or a list of either")


def _as_alternatives(value: object) -> object:
    """Takes the switch of chat completions for a count too."""
    return (0 if value else None) if isinstance(value, bool) else value


def with_suffix(prompt: RawText | Sequence[int], suffix: str | None) -> Prompt:
    """Makes a prompt the start of a gap to fill. Clients send an empty suffix when they mean none."""
    if not suffix:
        return prompt
    if not isinstance(prompt, RawText):
        raise FieldError("", "suffix", " needs a prompt that is text, not token ids.")
    return Infill(prompt.text, suffix, add_special_tokens=prompt.add_special_tokens)


class CompletionBody(ChoicesBody):
    prompt: Annotated[list[str | list[int]], PlainValidator(_prompts)]
    suffix: str = ""
    max_tokens: TokenCount = 16  # OpenAI's default on this route
    logprobs: Annotated[TopLogprobs | None, BeforeValidator(_as_alternatives)] = None
    top_logprobs: TopLogprobs | None = None
    echo: bool = False
    add_special_tokens: bool = True
    raw: bool = True  # Ollama's switch for no template, and this route never has one

    def query(self) -> Query:
        if self.suffix and self.echo:
            raise FieldError("", "echo", " cannot be used with suffix.")
        prompts = [
            with_suffix(
                RawText(prompt, self.add_special_tokens) if isinstance(prompt, str) else prompt, self.suffix
            )
            for prompt in self.prompt
        ]
        logprobs = self.top_logprobs or self.logprobs
        return self.make_query(
            prompts,
            echo=self.echo,
            n=self.n,
            logprobs=logprobs,
            prompt_logprobs=logprobs if self.echo else None,
        )

    def reply(self, model: str, started: Started) -> "CompletionReply":
        return CompletionReply(model, started, self.stream_options)


class CompletionReply(ChoicesReply):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"
    empty_delta: ClassVar[Json] = {"text": "", "logprobs": None}

    def __init__(self, model: str, started: Started, options: StreamOptions) -> None:
        super().__init__(model, started, options)
        self._offsets = [0] * self.choices

    def opening(self) -> list[Json]:
        return []

    def deltas(self, piece: Piece) -> list[Json]:
        logprobs = self._logprobs(piece.logprobs, self._offsets[piece.index])
        self._offsets[piece.index] += sum(token.characters for token in piece.logprobs or ())
        return [{"text": piece.text, "logprobs": logprobs}] if piece.parts or piece.logprobs else []

    def content(self, result: Completion) -> Json:
        return {"text": result.text, "logprobs": self._logprobs(result.logprobs, 0)}

    def _logprobs(self, tokens: list[TokenLogprob] | None, offset: int) -> Json | None:
        """Nothing predicts an echoed prompt's first token, so its logprob is NaN, and null here."""
        if tokens is None:
            return None
        return {
            "tokens": [token.text for token in tokens],
            "token_logprobs": [None if isnan(token.logprob) else token.logprob for token in tokens],
            "top_logprobs": [None if isnan(token.logprob) else _top(token) for token in tokens],
            "text_offset": list(accumulate((token.characters for token in tokens), initial=offset))[:-1],
        }


def _top(token: TokenLogprob) -> Json:
    """The likeliest tokens and the chosen one. Of two with the same label, the likelier stays."""
    top: Json = {}
    for other in (*token.top, token):
        top.setdefault(other.text, other.logprob)
    return top
