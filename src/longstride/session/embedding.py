"""An embedder or a reranker, running on a thread of this process."""

import asyncio
from concurrent.futures import Future
from functools import partial

import numpy as np
from numpy.typing import NDArray

from longstride.engine.packer import Input, Packer
from longstride.loading.encoder import EncoderRecording
from longstride.loading.load import Host
from longstride.models import Encoder
from longstride.models.encoder import POSITIONS, TYPES
from longstride.models.pooling import pooling_weights
from longstride.session.backend import Stats
from longstride.session.embedding_prompt import Prepared, prepare_pairs, prepare_texts
from longstride.session.embedding_query import EmbeddingQuery, Embeddings, Ranking, Rankings, RerankQuery
from longstride.session.workers import Workers, size_of


class EncoderSession:
    """Takes queries from any number of threads and event loops, and packs their inputs together.

    It does only its model's `task`, which the caller checks.
    """

    def __init__(self, model: EncoderRecording, host: Host) -> None:
        self.model = model
        self.name, self.context, self.task = model.checkpoint.name, model.context, model.task
        self.dimensions = model.graph.outputs["result"].width
        self._workers = Workers()
        self.packer = Packer(model.pack(host.runtime, host.check), model.pass_rows, partial(_describe, model))

    def embed(self, query: EmbeddingQuery) -> Embeddings:
        """Checks every input before any runs."""
        prepared = prepare_texts(self.model, query)
        return self._embeddings(query, prepared, _wait(self.packer.submit(prepared.inputs)))

    async def aembed(self, query: EmbeddingQuery) -> Embeddings:
        """As `embed`, with the work kept off the event loop. Cancelling the task cancels the query."""
        prepared = await self._workers.run(partial(prepare_texts, self.model, query), size_of(query))
        vectors = await asyncio.wrap_future(self.packer.submit(prepared.inputs))
        return await self._workers.run(partial(self._embeddings, query, prepared, vectors), vectors.size)

    def rerank(self, query: RerankQuery) -> Rankings:
        prepared = prepare_pairs(self.model, query)
        return _rankings(query, prepared, _wait(self.packer.submit(prepared.inputs)))

    async def arerank(self, query: RerankQuery) -> Rankings:
        prepared = await self._workers.run(partial(prepare_pairs, self.model, query), size_of(query))
        return _rankings(query, prepared, await asyncio.wrap_future(self.packer.submit(prepared.inputs)))

    def check_health(self) -> None:
        """Does nothing: a thread of this process lives as long as the process does."""

    async def stats(self) -> Stats:
        return Stats(running=self.packer.running, waiting=self.packer.waiting)

    def close(self) -> None:
        """Stops the model, from any thread. Queries in progress fail with the code "closed"."""
        self._workers.close()
        self.packer.close()

    def _embeddings(
        self, query: EmbeddingQuery, prepared: Prepared, vectors: NDArray[np.float32]
    ) -> Embeddings:
        vectors = np.ascontiguousarray(vectors[:, : query.dimensions])
        usual = self.model.pipeline.normalizes or vectors.shape[1] < self.dimensions
        if usual if query.normalize is None else query.normalize:
            for vector in vectors:
                _normalize(vector)
        return Embeddings(vectors, prepared.tokens, prepared.truncated)


def _describe(model: EncoderRecording, each: Input) -> dict[str, NDArray[np.generic]]:
    """Returns an input's rows of each input that the program has."""
    length, architecture = each.length, model.architecture

    def rows(name: str) -> NDArray[np.generic]:
        if name == POSITIONS and isinstance(architecture, Encoder):
            return architecture.positions(each.tokens())
        if name == TYPES and isinstance(architecture, Encoder):
            return np.arange(length) >= (each.first_type_tokens if architecture.token_types > 1 else length)
        return pooling_weights(name, length, each.unpooled_tokens)

    return {name: rows(name) for name in model.graph.inputs}


def _normalize(vector: NDArray[np.float32]) -> None:
    """Scales a vector to a length of 1. A running sum has one order on every machine, unlike `sum`."""
    wide = vector.astype(np.float64)
    vector[:] = wide / max(np.sqrt(np.add.accumulate(wide * wide)[-1]), 1e-12)


def _rankings(query: RerankQuery, prepared: Prepared, scores: NDArray[np.float32]) -> Rankings:
    rankings = [Ranking(index, score) for index, score in enumerate(scores[:, 0].tolist())]
    rankings.sort(key=lambda ranking: -ranking.score)
    return Rankings(rankings[: query.top_n], prepared.tokens, prepared.truncated)


def _wait(future: Future[NDArray[np.float32]]) -> NDArray[np.float32]:
    try:
        return future.result()
    finally:
        future.cancel()  # after Ctrl-C, the rest need not run
