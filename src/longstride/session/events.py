"""The one family of events: `Started`, then pieces until each choice has its completion, or a `Failure`."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, TypeAlias

from longstride.errors import GenerationError
from longstride.sampling import SamplingParams, TokenLogprob
from longstride.text.parts import Part, Reasoning, Text, ToolCall, join_parts, text_of

FinishReason: TypeAlias = Literal["stop", "length", "tool_calls"]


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
    """Without special tokens, tool calls, the stop token or the stop string."""
    reasoning: str | None
    """What a chat model thought before `text`, if it has markers for that."""
    tool_calls: list[ToolCall]
    parts: list[Part] = field(repr=False)
    """The reasoning, the text and the calls, in the order that they were written."""
    reasoning_tokens: int
    """How many of `token_ids` the reasoning took, its markers included."""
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

    @property
    def message(self) -> dict[str, Any]:
        """The answer as an assistant's message, to append to the conversation."""
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.text}}
            for call in self.tool_calls
        ]
        extras = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.text, **{k: v for k, v in extras.items() if v}}


class TokenSource(NamedTuple):
    """The text that one token released, and the drafter that guessed that token, if one did."""

    text: str
    reasoning: str
    drafter: str | None


@dataclass(frozen=True, slots=True)
class Started:
    """The query is valid. This holds all that a second try could decide otherwise.

    A template may print the date, and ids and seeds are drawn.
    """

    id: str
    prompts: list[list[int]]
    params: list[SamplingParams]  # for each prompt, with the model's defaults and a seed


@dataclass(frozen=True, slots=True)
class Piece:
    """What one step added to a sample. Text that may be half a character or a stop string comes later."""

    index: int
    """The sample's place in the flat list of results."""
    parts: list[Part]
    token_ids: list[int]
    logprobs: list[TokenLogprob] | None
    completion: Completion | None
    """The whole result, on a sample's last piece."""
    sources: list[TokenSource] = field(repr=False, compare=False)
    # These three count the whole sample so far. The seconds start at its first token.
    speculation: Speculation = field(repr=False, compare=False)
    cached_tokens: int = field(repr=False, compare=False)
    decode_seconds: float = field(repr=False, compare=False)
    # Only a query that asks for progress gets pieces with this count. They come before the first token.
    prompt_read: int | None = field(default=None, repr=False, compare=False)

    @property
    def text(self) -> str:
        return text_of(self.parts, Text)

    @property
    def reasoning(self) -> str:
        return text_of(self.parts, Reasoning)

    @property
    def finish_reason(self) -> FinishReason | None:
        return self.completion.finish_reason if self.completion else None

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True, slots=True)
class Failure:
    """One choice has failed. The others go on."""

    index: int
    error: GenerationError


def join_pieces(pieces: Sequence[Piece]) -> list[Piece]:
    """One piece for each choice, so that a reader that lags gets fewer and larger chunks."""
    by_choice: dict[int, list[Piece]] = {}
    for piece in pieces:
        by_choice.setdefault(piece.index, []).append(piece)
    return [_joined(run) if run[1:] else run[0] for run in by_choice.values()]


def _joined(run: list[Piece]) -> Piece:
    return replace(
        run[-1],
        parts=join_parts(part for piece in run for part in piece.parts),
        token_ids=[token for piece in run for token in piece.token_ids],
        logprobs=None if run[0].logprobs is None else [t for piece in run for t in piece.logprobs or ()],
        sources=[source for piece in run for source in piece.sources],
    )
