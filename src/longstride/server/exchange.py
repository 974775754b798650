"""One POST, from its body to the last byte of its reply, or to the client's hanging up."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Iterator
from contextlib import asynccontextmanager, suppress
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
from longstride.server import log
from longstride.server.encoding import SLICE_BYTES, encode, encode_gradually, in_slices
from longstride.server.results import BYTES_PER_ENTRY, Share, count_logprobs
from longstride.server.service import Service, backend_of
from longstride.server.uploads import Upload, check_text_size
from longstride.session.backend import Backend
from longstride.session.events import Completion, Piece
from longstride.session.models import Lease
from longstride.session.plan import Capability

T = TypeVar("T")
B = TypeVar("B", bound=Body)

_LOGPROB_BYTES = 64  # as JSON
_QUIET_SECONDS = 15.0  # proxies and clients drop a silent stream, and a long prefill takes minutes
_STREAM_HEADERS = [
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds chunks back
]


def json_response(data: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(encode(data), status, headers, "application/json")


def error_response(path: str, error: ApiError) -> Response:
    log.current().error = error
    headers = {"Retry-After": "1"} if error.status in (429, 503) else {}
    if error.status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    if error.status == 408:
        headers["Connection"] = "close"
    return json_response(error_body(path, error), error.status, headers)


class Exchange:
    def __init__(self, service: Service, scope: Scope, receive: Receive, send: Send) -> None:
        self.service = service
        self.status = log.HUNG_UP  # until the whole reply is out
        self.share = Share(service.results)
        self._upload = Upload(service.uploads)
        self._request = Request(scope, receive)
        self._send = send
        self._body_bytes = 0
        self._written_at = time.monotonic()
        self._is_mid_frame = False
        self._lease: Lease | None = None

    @asynccontextmanager
    async def using(
        self, name: object, needs: Capability | None = None, keep_alive: float | None = None
    ) -> AsyncIterator[None]:
        """Makes the named model this exchange's `lease`, loading it if need be."""
        async with self.service.use(name, needs, keep_alive) as self._lease:
            try:
                yield
            finally:
                self._lease = None

    @property
    def lease(self) -> Lease:
        assert self._lease is not None
        return self._lease

    @property
    def backend(self) -> Backend:
        return backend_of(self.lease)

    def close(self) -> None:
        """Gives back its part of the memory that all requests share."""
        self._upload.close()
        self.share.close()

    async def read(self, model: type[B]) -> B:
        raw = await self._upload.read(self._request.stream(), self._request.headers.get("content-length", ""))
        self._body_bytes = len(raw)

        def parse() -> B:
            check_text_size(raw)
            return model.read(parse_json(raw))

        return await self.off_loop(parse)

    def count_as_body(self, size: int) -> None:
        """For a body that names stored data, and so stands for a larger one."""
        self._body_bytes = max(self._body_bytes, size)
        self._upload.hold(self._body_bytes)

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

    async def respond_json(self, make: Callable[[], object], size: int | None = None) -> None:
        """For a reply that may be large: about `size` bytes, if it does not grow with the body."""
        size = self._body_bytes if size is None else size
        slices = await self.service.workers.run(lambda: in_slices(encode_gradually(make())), size)
        length = sum(map(len, slices))
        self.share.hold(length // BYTES_PER_ENTRY)
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % length)]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        with suppress(TimeoutError):  # the client is too slow, and its connection closes
            async with asyncio.timeout(limits.TRANSFER_SECONDS):
                await self._write_slices(slices, more=False)
                self.status = 200

    async def stream(self, reply: Reply, batches: AsyncIterator[list[Piece]]) -> None:
        headers = [(b"content-type", reply.content_type.encode()), *_STREAM_HEADERS]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        keeping_alive = asyncio.create_task(self._keep_alive(reply))
        try:
            await self._write(_frames(reply, reply.opening()))
            async for pieces in batches:
                lazy = (chunk for piece in pieces for chunk in reply.stream(piece))
                await self._write_chunks(reply, lazy, _size(pieces))
            # The Responses API ends by repeating everything.
            await self._write_chunks(reply, _lazily(reply.closing), _size(reply.results.values()))
            status, last = 200, []
        except _StalledError:
            raise
        except Exception as cause:
            log.current().error = error = ApiError.wrapping(cause)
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

    @property
    def _last_write(self) -> float:
        """It is now while a large frame is being made or sent, since no keep-alive may fall inside one."""
        return time.monotonic() if self._is_mid_frame else self._written_at

    async def _write_chunks(self, reply: Reply, chunks: Iterator[Json], size: int) -> None:
        """The chunks are made as they are taken, which is off the loop if they come to a large `size`."""
        if size <= SLICE_BYTES:
            if text := _frames(reply, chunks):
                await self._write(text)
            return
        self._is_mid_frame = True
        slices = await self.service.workers.run(lambda: in_slices(_gradual_frames(reply, chunks)), size)
        await self._write_slices(slices, more=True)
        self._is_mid_frame = False

    async def _write(self, text: str, *, more: bool = True) -> None:
        await self._write_slices([text.encode()], more=more)

    async def _write_slices(self, slices: list[bytes], *, more: bool) -> None:
        """Empties the list. Each slice waits for the client to read the one before."""
        slices.reverse()
        while slices:
            self._written_at = time.monotonic()
            message = {"type": "http.response.body", "body": slices.pop(), "more_body": more or bool(slices)}
            try:
                async with asyncio.timeout(self.service.settings.send_timeout):
                    await self._send(message)
            except TimeoutError:
                raise _StalledError from None
            if slices:
                await asyncio.sleep(0)  # a fast client never makes it wait


class Endpoint(Generic[B]):
    """The ASGI application of a route that reads a `body` and passes it to `handle`.

    The handler runs with the model that the body names, which must have the capability that it `needs`.
    If that is None, it has no model until it calls `Exchange.using`.
    """

    def __init__(
        self,
        service: Service,
        body: type[B],
        handle: Callable[[Exchange, B], Coroutine[Any, Any, None]],
        needs: Capability | None = "completion",
    ) -> None:
        self._service = service
        self._body = body
        self._handle = handle
        self._needs = needs

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(self._service, scope, receive, send)
        try:
            self._service.ready()
            self._service.check_room()
            body = await exchange.read(self._body)
            with body.blaming():
                await exchange.while_connected(self._run(exchange, body))
        except (ClientDisconnect, _StalledError):
            pass
        except Exception as cause:
            await exchange.respond(error_response(scope["path"], ApiError.wrapping(cause)))
        finally:
            exchange.close()
            self._service.metrics.requests.labels(scope["path"], exchange.status).inc()

    async def _run(self, exchange: Exchange, body: B) -> None:
        if self._needs is None:
            await self._handle(exchange, body)
            return
        async with exchange.using(body.as_given.get("model"), self._needs):
            await self._handle(exchange, body)


async def generate(exchange: Exchange, body: GenerationBody, name: str | None = None) -> None:
    """Serves every protocol, streamed or not. No header goes out until the query has been accepted.

    `name` is the model's in the reply, if that is not the lease's.
    """
    query = await exchange.off_loop(body.query)
    async with exchange.service.generate(exchange.lease, query, exchange.share) as (started, batches):
        reply = body.reply(name or exchange.lease.name, started)
        if body.stream:
            await exchange.stream(reply, batches)
            return
        await reply.collect(batches)
    await exchange.respond_json(reply.whole, _size(reply.results.values()))


class _StalledError(Exception):
    """The client has stopped reading. Leaving the reply unfinished closes its connection."""


def _size(items: Iterable[Piece | Completion]) -> int:
    """About the bytes that they make as JSON."""
    return sum(len(item.text) + count_logprobs(item.logprobs) * _LOGPROB_BYTES for item in items)


def _lazily(make: Callable[[], list[Json]]) -> Iterator[Json]:
    yield from make()


def _frames(reply: Reply, chunks: Iterable[Json]) -> str:
    return "".join([encode(chunk).join(reply.frame(chunk)) for chunk in chunks])


def _gradual_frames(reply: Reply, chunks: Iterable[Json]) -> Iterator[str]:
    for chunk in chunks:
        start, end = reply.frame(chunk)
        yield start
        yield from encode_gradually(chunk)
        yield end
