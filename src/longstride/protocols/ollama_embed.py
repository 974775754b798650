"""Ollama's /api/embed, and the older /api/embeddings, which takes one text."""

import time
from abc import abstractmethod
from typing import Annotated, ClassVar

from pydantic import Field

from longstride.protocols.embeddings import check_size
from longstride.protocols.fields import Items, Json, string_as
from longstride.protocols.ollama import OllamaBody
from longstride.protocols.ollama_reply import nanoseconds
from longstride.session.embedding_query import EmbeddingQuery, Embeddings


class OllamaEmbedding(OllamaBody):
    truncate: bool = False  # Ollama cuts a long text by default, and does not say so

    @abstractmethod
    def as_query(self) -> EmbeddingQuery:
        """A query with no inputs asks only for its model to be loaded, or unloaded."""

    @abstractmethod
    def reply(self, model: str, loaded: float, result: Embeddings) -> Json:
        """`loaded` is when the model was ready, by `time.perf_counter`."""


class OllamaEmbedBody(OllamaEmbedding):
    input: Annotated[Items[str], string_as(str)] = Field(default_factory=list)
    dimensions: int = 0  # 0 is all of them

    def as_query(self) -> EmbeddingQuery:
        check_size(len(self.input), "input")
        texts = [] if self.as_given.get("input") == "" else self.input
        return EmbeddingQuery(
            texts, dimensions=self.dimensions or None, normalize=True, truncate=self.truncate
        )

    def reply(self, model: str, loaded: float, result: Embeddings) -> Json:
        return {
            "model": model,
            "embeddings": result.vectors.tolist(),
            "total_duration": nanoseconds(time.perf_counter() - self._received),
            "load_duration": nanoseconds(loaded - self._received),
            "prompt_eval_count": result.tokens,
        } | ({"truncated": result.truncated} if self.truncate else {})


class OllamaPromptBody(OllamaEmbedding):
    """Its vector is not normalised, so that it matches those that apps have stored from Ollama."""

    spelling: ClassVar = {"input": "prompt"}

    prompt: str = ""

    def as_query(self) -> EmbeddingQuery:
        return EmbeddingQuery([self.prompt] if self.prompt else [], normalize=False, truncate=self.truncate)

    def reply(self, model: str, loaded: float, result: Embeddings) -> Json:
        return {"embedding": result.vectors.ravel().tolist()}
