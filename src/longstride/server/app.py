"""The routes."""

from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from longstride.protocols.chat import ChatBody
from longstride.protocols.completions import CompletionBody
from longstride.protocols.errors import ApiError
from longstride.protocols.fields import Json
from longstride.protocols.infill import InfillBody
from longstride.protocols.messages import CountTokensBody, MessagesBody
from longstride.protocols.responses import ResponsesBody
from longstride.protocols.responses_store import ResponseStore
from longstride.protocols.tokens import DetokenizeBody, TokenizeBody
from longstride.server import embeddings
from longstride.server.auth import RequireKey
from longstride.server.exchange import Endpoint, Exchange, error_response, generate, json_response
from longstride.server.log import LogRequests
from longstride.server.ollama import ollama_routes
from longstride.server.origins import RefuseForeignPages
from longstride.server.page import WithPage
from longstride.server.service import Service
from longstride.session.query import Prompt


def make_app(service: Service) -> ASGIApp:
    posts: dict[str, ASGIApp] = {
        "/v1/chat/completions": Endpoint(service, ChatBody, generate),
        "/v1/completions": Endpoint(service, CompletionBody, generate),
        "/infill": Endpoint(service, InfillBody, generate, needs="infill"),
        "/v1/responses": Endpoint(service, ResponsesBody, _respond),
        "/v1/messages": Endpoint(service, MessagesBody, generate),
        "/v1/messages/count_tokens": Endpoint(service, CountTokensBody, _count_tokens),
        "/tokenize": Endpoint(service, TokenizeBody, _tokenize),
        "/detokenize": Endpoint(service, DetokenizeBody, _detokenize),
        **embeddings.routes(service),
    }
    gets = {"/v1/models": _models, "/v1/models/{name:path}": _model, "/health": _health, "/metrics": _metrics}
    routes = [Route(path, endpoint, methods=["POST"]) for path, endpoint in posts.items()]
    routes += [Route(path, endpoint) for path, endpoint in gets.items()]
    routes.append(Route("/v1/responses/{id}", _stored, methods=["GET", "DELETE"]))
    # Clients differ on whether the address that they are given ends in /v1.
    routes += [Route(r.path[3:], r.endpoint, methods=r.methods) for r in routes if r.path.startswith("/v1/")]
    routes += ollama_routes(service)
    router = Starlette(routes=routes, exception_handlers={ApiError: _refuse, HTTPException: _refuse})
    router.state.service = service

    app: ASGIApp = router
    settings = service.settings
    if settings.api_key is not None:
        app = RequireKey(app, settings.api_key)
    if settings.cors_origins:  # outside the key, because a browser's preflight carries no key
        app = CORSMiddleware(
            app,
            allow_origins=settings.cors_origins,
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            expose_headers=["Retry-After"],
        )
    return LogRequests(RefuseForeignPages(WithPage(app) if settings.page else app, settings))


async def _respond(exchange: Exchange, body: ResponsesBody) -> None:
    exchange.count_as_body(await exchange.off_loop(partial(body.use_store, exchange.service.responses)))
    await generate(exchange, body)


async def _stored(request: Request) -> Response:
    store: ResponseStore = request.app.state.service.responses
    salt, name = request.query_params.get("cache_salt"), request.path_params["id"]
    if (response := store.response(salt, name)) is None:
        raise ApiError(
            f"There is no stored response {request.scope['path']}.", 404, code="response_not_found"
        )
    if request.method != "DELETE":
        return Response(response, media_type="application/json")
    store.delete(salt, name)
    return json_response({"id": name, "object": "response", "deleted": True})


async def _count_tokens(exchange: Exchange, body: CountTokensBody) -> None:
    tokens = await _encode(exchange, body.chat)
    await exchange.respond(json_response({"input_tokens": len(tokens)}))


async def _tokenize(exchange: Exchange, body: TokenizeBody) -> None:
    tokens = await _encode(exchange, body.subject)
    context = exchange.backend.context
    await exchange.respond_json(lambda: {"count": len(tokens), "max_model_len": context, "tokens": tokens})


async def _encode(exchange: Exchange, make_prompt: Callable[[], Prompt]) -> list[int]:
    with exchange.service.places(1):
        return await exchange.backend.tokenize(await exchange.off_loop(make_prompt))


async def _detokenize(exchange: Exchange, body: DetokenizeBody) -> None:
    with exchange.service.places(1):
        text = await exchange.backend.detokenize(body.tokens)
    await exchange.respond_json(lambda: {"prompt": text})


async def _models(request: Request) -> Response:
    service: Service = request.app.state.service
    cards = [_card(service, name) for name in service.ready().names]
    paging = {"has_more": False, "first_id": cards[0]["id"], "last_id": cards[-1]["id"]}
    return json_response({"object": "list", "data": cards, **paging})


async def _model(request: Request) -> Response:
    service: Service = request.app.state.service
    if (name := service.ready().resolve(request.path_params["name"])) is None:
        raise ApiError(f"There is no such model. {service.ready().listing()}", 404, code="model_not_found")
    return json_response(_card(service, name))


def _card(service: Service, name: str) -> Json:
    """OpenAI and Anthropic share this route, so it has the fields of both."""
    model = service.ready().names[name]
    return {
        "id": name,
        "object": "model",
        "created": service.created,
        "owned_by": "longstride",
        "root": model.name,
        "max_model_len": model.card.context,
        "capabilities": list(model.card.capabilities),
        "status": model.status,
        "type": "model",
        "display_name": name,
        "created_at": datetime.fromtimestamp(service.created, UTC).isoformat(),
    }


async def _health(request: Request) -> Response:
    request.app.state.service.ready().check_health()
    return json_response({"status": "ok"})


async def _metrics(request: Request) -> Response:
    service: Service = request.app.state.service
    return Response(await service.metrics.render(service.models), media_type=CONTENT_TYPE_LATEST)


async def _refuse(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    if not isinstance(error, HTTPException):
        return error_response(path, ApiError.wrapping(error))
    if request.headers.get("upgrade", "").lower() == "websocket":
        # At this status Codex turns to plain HTTP at once. At any other it first retries for seconds.
        return error_response(path, ApiError("This server has no WebSocket routes. Use HTTP.", 426))
    response = error_response(
        path, ApiError(f"There is no route {request.method} {path}.", error.status_code)
    )
    response.headers.update(error.headers or {})
    return response
