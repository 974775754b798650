"""What a request gives back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

from longstride.sampling import TokenLogprob

FinishReason: TypeAlias = Literal["stop", "length"]


@dataclass(frozen=True, slots=True)
class Speculation:
    """How an answer was reached. Each step emits one token, and one more for each accepted guess."""

    steps: int
    drafted: int
    accepted: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Completion:
    """One sample for one prompt."""

    text: str
    """Without special tokens, the stop token or the stop string."""
    reasoning: str | None
    """What a chat model thought before `text`, if it has markers for that."""
    reasoning_tokens: int
    """How many of `token_ids` that took, its markers included."""
    token_ids: list[int]
    """Every generated token, the one that stopped it included."""
    logprobs: list[TokenLogprob] | None
    finish_reason: FinishReason
    stop_reason: str | int | None
    """The stop string or the stop token's id."""
    seed: int
    speculation: Speculation
    prompt_token_ids: list[int]
    prompt_logprobs: list[TokenLogprob | None] | None
    """One for each prompt token. The first, which nothing predicts, is None."""
    cached_tokens: int
    """Prompt tokens that came from the prefix cache."""
    accepted_prediction_tokens: int
    """Tokens of the request's `prediction` that appeared in the answer."""
    rejected_prediction_tokens: int


class TokenSource(NamedTuple):
    """The part of a piece that one token released, and the drafter that guessed that token, if one did."""

    text: str
    reasoning: str
    drafter: str | None


@dataclass(frozen=True, slots=True)
class Piece:
    """What one step added to a sample. Text that may be half a character or a stop string comes later."""

    index: int
    """The sample's place in the flat list of results."""
    text: str
    reasoning: str
    token_ids: list[int]
    logprobs: list[TokenLogprob] | None
    completion: Completion | None
    """The whole result, on a sample's last piece."""
    _sources: Sequence[TokenSource] = field(default=(), repr=False, compare=False)

    @property
    def finish_reason(self) -> FinishReason | None:
        return self.completion.finish_reason if self.completion else None

    def __str__(self) -> str:
        return self.text
