"""The model's own log-probabilities, before any bias, penalty, temperature or filter."""

import math
from dataclasses import dataclass, field

from longstride import _native
from longstride.errors import GenerationError
from longstride.text import Tokenizer

_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))  # of UTF-8


@dataclass(frozen=True, slots=True)
class TokenLogprob:
    id: int
    text: str
    logprob: float
    top: tuple["TokenLogprob", ...] = ()
    """The likeliest tokens at this position, best first."""
    data: bytes = field(default=b"", repr=False, compare=False)
    """The token's exact bytes."""
    characters: int = field(default=0, repr=False, compare=False)
    """How many characters of the text start in this token."""


def read_logprob(
    runtime: _native.Runtime, tokenizer: Tokenizer, logits: _native.Output, row: int, token: int, top: int
) -> TokenLogprob:
    logprob, best = _native.logprobs(runtime, logits, row, token, top)
    if math.isnan(logprob):
        raise not_finite()
    return described(tokenizer, token, logprob, tuple(described(tokenizer, *other) for other in best))


def described(
    tokenizer: Tokenizer, token: int, logprob: float, top: tuple[TokenLogprob, ...] = ()
) -> TokenLogprob:
    data = tokenizer.token_bytes(token)
    characters = 0 if tokenizer.is_special(token) else count_characters(data)
    return TokenLogprob(token, tokenizer.token_text(token), logprob, top, data, characters)


def count_characters(data: bytes) -> int:
    return len(data.translate(None, _CONTINUATION_BYTES))


def not_finite() -> GenerationError:
    return GenerationError("The model's logits are NaN or infinite: its weights overflow on this input.")
