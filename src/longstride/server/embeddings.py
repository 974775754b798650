"""The routes of embedding models and rerankers."""

from collections.abc import Callable
from functools import partial

from starlette.types import ASGIApp

from longstride.protocols.embeddings import EmbeddingsBody
from longstride.protocols.fields import Json
from longstride.protocols.rerank import RerankBody
from longstride.server import log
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


async def embed(exchange: Exchange, query: EmbeddingQuery, reply: Callable[[Embeddings], Json]) -> None:
    """Embeds with the exchange's model, under the limits on the queue and on memory, and responds."""
    session = _session(exchange)
    size = len(query.inputs) * session.dimensions * _BYTES_PER_NUMBER
    exchange.share.hold(size // BYTES_PER_ENTRY)
    with exchange.service.places(1):
        result = await session.aembed(query)
    _count(exchange, result.tokens)
    await exchange.respond_json(partial(reply, result), size)


async def _embeddings(exchange: Exchange, body: EmbeddingsBody) -> None:
    await embed(exchange, body.as_query(), partial(body.reply, exchange.lease.name))


async def _rerank(exchange: Exchange, body: RerankBody) -> None:
    with exchange.service.places(1):
        result = await _session(exchange).arerank(body.as_query())
    _count(exchange, result.tokens)
    await exchange.respond_json(partial(body.reply, exchange.lease.name, result))


def _count(exchange: Exchange, tokens: int) -> None:
    exchange.service.metrics.record_input(exchange.lease.model.name, tokens)
    log.current().prompt_tokens = tokens


def _session(exchange: Exchange) -> EncoderSession:
    session = exchange.lease.session
    assert isinstance(session, EncoderSession)
    return session
