"""What `run` and `chat` need of a model, whether it is in this process or on a server."""

from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

if TYPE_CHECKING:
    from longstride import LLM, Completion, SamplingParams

Messages: TypeAlias = list[dict[str, Any]]


@dataclass(frozen=True)
class Totals:
    finish_reason: str
    prompt_tokens: int
    tokens: int
    steps: int
    seed: int


@dataclass(frozen=True)
class Update:
    """What a step added to an answer. Each of `sources` is a token's text, its reasoning and its drafter."""

    text: str
    reasoning: str
    sources: Sequence[tuple[str, str, str | None]]
    totals: Totals | None = None  # in the last one


class Responder(Protocol):
    name: str
    context: int

    def stream(self, prompt: Messages) -> Generator[Update, None, None]:
        """Answers. Closing the generator stops the answer."""

    def prefill_progress(self) -> tuple[int, int]:
        """Returns the tokens read of the prompt and those in all, or zeros. Any thread may call it."""


class LocalResponder:
    def __init__(self, llm: "LLM", params: "SamplingParams") -> None:
        from longstride.sampling.usual import with_usual_sampling  # slow to import

        self.name, self.context = llm.name, llm.context
        self._llm, self._params = llm, with_usual_sampling(params, llm.default_params)

    def check(self, prompt: Messages) -> None:
        """Raises if this could not be answered."""
        self._llm.stream(prompt, self._params).close()

    def stream(self, prompt: Messages | str) -> Generator[Update, None, None]:
        with closing(self._llm.stream(prompt, self._params)) as pieces:
            for piece in pieces:
                totals = _totals(piece.completion) if piece.completion else None
                yield Update(piece.text, piece.reasoning, piece.sources, totals)

    def prefill_progress(self) -> tuple[int, int]:
        return self._llm.prefill_progress()


def _totals(result: "Completion") -> Totals:
    counts = len(result.prompt_token_ids), len(result.token_ids), result.speculation.steps
    return Totals(result.finish_reason, *counts, result.seed)
