"""What is asked of an embedder or a reranker, and what it gives back."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class EmbeddingQuery:
    inputs: Sequence[str | Sequence[int]]  # tokens run as they are, so they hold the model's special ones
    prompt_name: str | None = None  # one of the model's prompts, to go before each text
    prompt: str | None = None  # or the caller's own
    dimensions: int | None = None  # keeps so many leading ones
    normalize: bool | None = None  # to a length of 1. By default, if the model does or if they are cut
    truncate: bool = False  # cuts an input that is too long, which is otherwise refused


@dataclass(frozen=True)
class RerankQuery:
    query: str
    documents: Sequence[str]
    top_n: int | None = None
    instruction: str | None = None  # what counts as relevant, for a model that is told
    truncate: bool = False


@dataclass(frozen=True)
class Ranking:
    """A document's place in the list that was given, and how well it answers the query."""

    index: int
    score: float


@dataclass(frozen=True)
class Embeddings:
    vectors: NDArray[np.float32]  # [input][dimension]
    tokens: int  # that the model read
    truncated: list[int]  # the inputs that were cut


@dataclass(frozen=True)
class Rankings:
    rankings: list[Ranking]  # best first, and ties in their given order
    tokens: int
    truncated: list[int]
