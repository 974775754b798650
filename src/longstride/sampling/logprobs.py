"""The model's own log-probabilities, before any bias, penalty, temperature or filter."""

import math
from dataclasses import dataclass

from longstride import _native
from longstride.errors import GenerationError
from longstride.text import Tokenizer


@dataclass(frozen=True, slots=True)
class TokenLogprob:
    id: int
    text: str
    logprob: float
    top: tuple["TokenLogprob", ...] = ()
    """The likeliest tokens at this position, best first."""


def read_logprob(
    runtime: _native.Runtime, tokenizer: Tokenizer, logits: _native.Output, row: int, token: int, top: int
) -> TokenLogprob:
    logprob, best = _native.logprobs(runtime, logits, row, token, top)
    if math.isnan(logprob):
        raise not_finite()
    alternatives = tuple(TokenLogprob(other, tokenizer.token_text(other), value) for other, value in best)
    return TokenLogprob(token, tokenizer.token_text(token), logprob, alternatives)


def not_finite() -> GenerationError:
    return GenerationError("The model's logits are NaN or infinite: its weights overflow on this input.")
