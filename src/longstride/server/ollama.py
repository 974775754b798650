"""Ollama's routes."""

import time
from functools import partial
from importlib.metadata import version

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from longstride.protocols import ollama_models
from longstride.protocols.errors import ApiError
from longstride.protocols.ollama import OllamaBody, OllamaChatBody, OllamaGenerateBody, OllamaGeneration
from longstride.protocols.ollama_embed import OllamaEmbedBody, OllamaEmbedding, OllamaPromptBody
from longstride.protocols.ollama_models import NameBody
from longstride.server import embeddings
from longstride.server.exchange import Endpoint, Exchange, generate, json_response
from longstride.server.service import Service
from longstride.session.plan import Capability

_NO_CHANGES = "This server does not change the machine's models."
_TO_PULL = (
    "On its machine, run `longstride pull MODEL` for a model on Hugging Face, or `ollama pull NAME` and then "
    "serve ollama:NAME. The server must be restarted with it."
)
_TO_CREATE = "On its machine, run `ollama create` against Ollama itself, and then serve ollama:NAME."
_INSTEAD = {
    "/api/create": _TO_CREATE,
    "/api/blobs/{digest}": _TO_CREATE,
    "/api/copy": "To give a model another name, start it with `longstride serve --alias NAME=MODEL`.",
    "/api/delete": "On its machine, run `longstride rm MODEL`, or `ollama rm NAME` for one of Ollama's.",
    "/api/push": "To publish a model, run `ollama push` against Ollama itself.",
}


def ollama_routes(service: Service) -> list[Route]:
    posts: dict[str, ASGIApp] = {
        "/api/chat": Endpoint(service, OllamaChatBody, _generate, needs=None),
        "/api/generate": Endpoint(service, OllamaGenerateBody, _generate, needs=None),
        "/api/embed": Endpoint(service, OllamaEmbedBody, _embed, needs=None),
        "/api/embeddings": Endpoint(service, OllamaPromptBody, _embed, needs=None),
        "/api/show": Endpoint(service, NameBody, _show, needs=None),
        "/api/pull": Endpoint(service, NameBody, _pull, needs=None),
    }
    gets = {"/": _is_running, "/api/version": _version, "/api/tags": _tags, "/api/ps": _ps}
    return [
        *(Route(path, endpoint, methods=["POST"]) for path, endpoint in posts.items()),
        *(Route(path, endpoint) for path, endpoint in gets.items()),
        *(Route(path, _refuse_change, methods=["POST", "DELETE"]) for path in _INSTEAD),
    ]


async def _generate(exchange: Exchange, body: OllamaGeneration) -> None:
    name = _name_for_reply(exchange, body)
    if not body.is_empty:
        async with exchange.using(body.model, "completion", body.keep_alive):
            await generate(exchange, body, name)
        return
    if body.keep_alive == 0:
        exchange.service.ready().unload(body.model)
    else:
        async with exchange.using(body.model, None, body.keep_alive):
            pass
    await exchange.respond(_one_line(json_response(body.empty_reply(name))))


async def _embed(exchange: Exchange, body: OllamaEmbedding) -> None:
    async with exchange.using(body.model, "embedding", body.keep_alive):
        reply = partial(body.reply, _name_for_reply(exchange, body, "embedding"), time.perf_counter())
        await embeddings.embed(exchange, body.as_query(), reply)


def _name_for_reply(exchange: Exchange, body: OllamaBody, needs: Capability | None = None) -> str:
    """Apps match a reply to a model by the name that they gave. A name that is not served is not repeated."""
    model = exchange.service.find(body.model, needs)
    return body.model if exchange.service.ready().resolve(body.model) else model.name


async def _show(exchange: Exchange, body: NameBody) -> None:
    model, models = exchange.service.find(body.model), exchange.service.ready()
    adapter = models.adapter_of(models.resolve(body.model) or model.name)
    await exchange.respond(json_response(ollama_models.show(model, adapter)))


async def _pull(exchange: Exchange, body: NameBody) -> None:
    """Many apps pull their model at each start, to be sure that it is there."""
    if not exchange.service.ready().resolve(body.model):
        raise ApiError(f"{_NO_CHANGES} {_TO_PULL}", 501)
    await exchange.respond(_one_line(json_response({"status": "success"})))


def _one_line(response: Response) -> Response:
    """Ends a JSON reply with a line end, so that it is also a whole stream."""
    return Response(bytes(response.body) + b"\n", media_type=response.media_type)


async def _refuse_change(request: Request) -> Response:
    advice = _INSTEAD.get(request.scope["path"], _TO_CREATE)
    raise ApiError(f"{_NO_CHANGES} {advice}", 501)


async def _is_running(request: Request) -> Response:
    return PlainTextResponse("Ollama is running")  # apps look for these very words


async def _version(request: Request) -> Response:
    return json_response({"version": ollama_models.API_VERSION, "longstride": version("longstride")})


async def _tags(request: Request) -> Response:
    return json_response(ollama_models.tags(request.app.state.service.ready()))


async def _ps(request: Request) -> Response:
    return json_response(ollama_models.running(request.app.state.service.ready()))
