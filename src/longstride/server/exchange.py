"""One POST, from its body to the last byte of its reply, or to the client's hanging up."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from contextlib import suppress
from typing import Any, Generic, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from longstride.protocols import limits
from longstride.protocols.body import parse_json
from longstride.protocols.errors import ApiError, error_body
from longstride.protocols.fields import Body, Json
from longstride.protocols.generation import GenerationBody
from longstride.protocols.reply import Reply
from longstride.server.service import Service
from longstride.session.events import Piece

T = TypeVar("T")
B = TypeVar("B", bound=Body)

_HUNG_UP = 499  # nginx's status for it, and only ever a label in the metrics
_LOGPROB_BYTES = 64  # as JSON; only logprobs make a reply slow to build
_QUIET_SECONDS = 15.0  # proxies and clients drop a silent stream, and a long prefill takes minutes
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds chunks back
]

# ASCII only: some clients would split a line at U+2028 or U+0085.
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def json_response(data: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(_encode(data), status, headers, "application/json")


def error_response(path: str, error: ApiError) -> Response:
    headers = {"Retry-After": "1"} if error.status in (429, 503) else {}
    if error.status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    return json_response(error_body(path, error), error.status, headers)


class Exchange:
    def __init__(self, service: Service, scope: Scope, receive: Receive, send: Send) -> None:
        self.service = service
        self.status = _HUNG_UP  # until the whole reply is out
        self._request = Request(scope, receive)
        self._send = send
        self._body_bytes = 0
        self._last_write = time.monotonic()

    async def read(self, model: type[B]) -> B:
        declared, raw = self._request.headers.get("content-length", ""), bytearray()
        _check_size(int(declared) if declared.isdecimal() else 0)
        async for chunk in self._request.stream():
            raw += chunk
            _check_size(len(raw))
        self._body_bytes = len(raw)
        return await self.off_loop(lambda: model.read(parse_json(raw)))

    async def off_loop(self, work: Callable[[], T]) -> T:
        """For work that grows with the body."""
        return await self.service.workers.run(work, self._body_bytes)

    async def while_connected(self, work: Coroutine[Any, Any, None]) -> None:
        """The body has been read, so the next message can only be a disconnect, or the reply's end."""
        task = asyncio.create_task(work)
        watcher = asyncio.ensure_future(self._request.receive())
        try:
            await asyncio.wait((task, watcher), return_when=asyncio.FIRST_COMPLETED)
        finally:
            watcher.cancel()
            task.cancel()
        await asyncio.wait((task,))
        if not task.cancelled():
            task.result()

    async def respond(self, response: Response) -> None:
        await response(self._request.scope, self._request.receive, self._send)
        self.status = response.status_code

    async def stream(self, reply: Reply, batches: AsyncIterator[list[Piece]]) -> None:
        await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        keeping_alive = asyncio.create_task(self._keep_alive(reply))
        try:
            await self._write(_frames(reply, reply.opening()))
            async for pieces in batches:
                if chunks := [chunk for piece in pieces for chunk in reply.stream(piece)]:
                    await self._write(_frames(reply, chunks))
            status, last = 200, reply.closing()
        except _StalledError:
            raise
        except Exception as cause:
            error = ApiError.wrapping(cause)
            status, last = error.status, reply.failure(error)
        finally:
            keeping_alive.cancel()
        await self._write(_frames(reply, last) + reply.terminator, more=False)
        self.status = status

    async def _keep_alive(self, reply: Reply) -> None:
        while True:
            await asyncio.sleep(self._last_write + _QUIET_SECONDS - time.monotonic())
            if time.monotonic() >= self._last_write + _QUIET_SECONDS:
                with suppress(_StalledError):  # the stream's own next write deals with it
                    await self._write(_frames(reply, reply.keep_alive()))

    async def _write(self, text: str, *, more: bool = True) -> None:
        self._last_write = time.monotonic()
        try:
            async with asyncio.timeout(self.service.settings.send_timeout):
                await self._send({"type": "http.response.body", "body": text.encode(), "more_body": more})
        except TimeoutError:
            raise _StalledError from None


class Endpoint(Generic[B]):
    """The ASGI application of a route that reads a `model` and passes it to `handle`."""

    def __init__(
        self, service: Service, model: type[B], handle: Callable[[Exchange, B], Coroutine[Any, Any, None]]
    ) -> None:
        self._service = service
        self._model = model
        self._handle = handle

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(self._service, scope, receive, send)
        try:
            self._service.ready()
            self._service.check_room()
            body = await exchange.read(self._model)
            with body.blaming():
                await exchange.while_connected(self._handle(exchange, body))
        except (ClientDisconnect, _StalledError):
            pass
        except Exception as cause:
            await exchange.respond(error_response(scope["path"], ApiError.wrapping(cause)))
        finally:
            self._service.metrics.requests.labels(scope["path"], exchange.status).inc()


async def generate(exchange: Exchange, body: GenerationBody) -> None:
    """Serves every protocol, streamed or not. No header goes out until the query has been accepted."""
    service = exchange.service
    async with service.generate(await exchange.off_loop(body.query)) as (started, batches):
        reply = body.reply(service.ready().name, started)
        if body.stream:
            await exchange.stream(reply, batches)
            return
        await reply.collect(batches)
    logprobs = sum(1 + len(token.top) for result in reply.results.values() for token in result.logprobs or ())
    response = await service.workers.run(lambda: json_response(reply.whole()), logprobs * _LOGPROB_BYTES)
    await exchange.respond(response)


class _StalledError(Exception):
    """The client has stopped reading. Leaving the reply unfinished closes its connection."""


def _check_size(size: int) -> None:
    if size > limits.BODY_BYTES:
        raise ApiError(f"The body is over the limit of {limits.BODY_BYTES} bytes.", 413)


def _frames(reply: Reply, chunks: Iterable[Json]) -> str:
    if reply.names_events:
        return "".join([f"event: {chunk['type']}\ndata: {_encode(chunk)}\n\n" for chunk in chunks])
    return "".join([f"data: {_encode(chunk)}\n\n" for chunk in chunks])
