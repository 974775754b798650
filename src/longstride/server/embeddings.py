"""The routes of embedding models and rerankers."""

from functools import partial

from starlette.types import ASGIApp

from longstride.protocols.embeddings import EmbeddingsBody
from longstride.protocols.rerank import RerankBody
from longstride.server.exchange import Endpoint, Exchange
from longstride.server.results import BYTES_PER_ENTRY
from longstride.server.service import Service
from longstride.session.embedding import EncoderSession
from longstride.session.embedding_query import EmbeddingQuery, Embeddings

_BYTES_PER_NUMBER = 56  # of a vector, as a Python float and then as JSON


def routes(service: Service) -> dict[str, ASGIApp]:
    rerank = Endpoint(service, RerankBody, _rerank, "rerank")
    embeddings = Endpoint(service, EmbeddingsBody, _embeddings, "embedding")
    return {"/v1/embeddings": embeddings, "/v1/rerank": rerank, "/v2/rerank": rerank}


async def embed(exchange: Exchange, query: EmbeddingQuery) -> Embeddings:
    """Embeds with the exchange's model, under the limits on the queue and on memory."""
    session = _session(exchange)
    exchange.share.hold(len(query.inputs) * session.dimensions * _BYTES_PER_NUMBER // BYTES_PER_ENTRY)
    with exchange.service.places(1):
        result = await session.aembed(query)
    exchange.service.metrics.record_input(exchange.lease.model.name, result.tokens)
    return result


async def _embeddings(exchange: Exchange, body: EmbeddingsBody) -> None:
    result = await embed(exchange, body.as_query())
    size = result.vectors.size * _BYTES_PER_NUMBER
    await exchange.respond_json(partial(body.reply, exchange.lease.name, result), size)


async def _rerank(exchange: Exchange, body: RerankBody) -> None:
    with exchange.service.places(1):
        result = await _session(exchange).arerank(body.as_query())
    exchange.service.metrics.record_input(exchange.lease.model.name, result.tokens)
    await exchange.respond_json(partial(body.reply, exchange.lease.name, result))


def _session(exchange: Exchange) -> EncoderSession:
    session = exchange.lease.session
    assert isinstance(session, EncoderSession)
    return session
