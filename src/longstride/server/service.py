"""What every route shares: the models once they are ready, the queue limit and the metrics."""

import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import replace
from typing import cast

from longstride.errors import LongstrideError
from longstride.protocols import limits
from longstride.protocols.errors import ApiError
from longstride.protocols.responses_store import ResponseStore
from longstride.sampling.params import with_defaults
from longstride.server import log
from longstride.server.metrics import Metrics
from longstride.server.results import ResultMemory, Share
from longstride.server.settings import Settings
from longstride.server.uploads import Uploads
from longstride.session.backend import Backend, Generation
from longstride.session.events import Piece
from longstride.session.models import Lease, Models, Served
from longstride.session.plan import Capability
from longstride.session.query import Query
from longstride.session.workers import Workers

_STATUSES = {"model_not_supported": 400, "model_not_found": 404, "model_load_failed": 500}


class Service:
    def __init__(self, names: Sequence[str], settings: Settings) -> None:
        """`names` are the models that the metrics name until `models` is set."""
        self.settings = settings
        self.models: Models | None = None
        self.created = int(time.time())
        self.responses = ResponseStore()
        self.workers = Workers()
        self.uploads = Uploads()
        self.results = ResultMemory()
        self.metrics = Metrics(names, settings.max_queue)
        self.metrics.queue.set_function(lambda: self._queue_length)
        self._queue_length = 0

    def ready(self) -> Models:
        if self.models is None:
            raise ApiError("The model is still loading.", 503)
        return self.models

    def find(self, name: object, needs: Capability | None = None) -> Served:
        """As `Models.find`, with HTTP's statuses. The request is logged under this model."""
        entry = log.current()
        entry.model = self.ready().resolve(name)
        with _with_statuses():
            model = self.ready().find(name, needs)
        entry.model = entry.model or model.name
        return model

    @asynccontextmanager
    async def use(
        self, name: object, needs: Capability | None = None, keep_alive: float | None = None
    ) -> AsyncIterator[Lease]:
        """As `Models.use`, with HTTP's statuses. A request holds a place in the queue while it waits."""
        self.find(name, needs)
        async with AsyncExitStack() as stack:
            with _with_statuses(), self.places(1):
                lease = await stack.enter_async_context(self.ready().use(name, needs, keep_alive))
            self.metrics.model_requests.labels(lease.model.name).inc()
            yield lease

    def check_room(self) -> None:
        if self._queue_length >= self.settings.max_queue:
            raise ApiError(
                f"The queue is full: its limit is {self.settings.max_queue}. Try again shortly.",
                429,
                code="rate_limit_exceeded",
            )

    @contextmanager
    def places(self, count: int) -> Iterator[None]:
        """One free place admits a request of any size, or a large one could wait for ever."""
        self.check_room()
        self._queue_length += count
        try:
            yield
        finally:
            self._queue_length -= count

    @asynccontextmanager
    async def generate(self, lease: Lease, query: Query, share: Share) -> AsyncIterator[Generation]:
        """The backend's answer, under the limits on the queue and on memory, and measured."""
        accepted = time.perf_counter()
        query = replace(query, max_sampled_tokens=limits.SAMPLED_PROMPT_TOKENS, lora=lease.lora)
        filled = replace(query, params=[with_defaults(each, self.settings.sampling) for each in query.params])
        with self.places(query.choices):
            async with backend_of(lease).generate(filled) as (started, batches):
                log.current().prompt_tokens = sum(map(len, started.prompts))
                share.admit(query, started, lease.model.card.context)
                yield started, self._measured(lease.model.name, batches, accepted, share)

    async def _measured(
        self, model: str, batches: AsyncIterator[list[Piece]], accepted: float, share: Share
    ) -> AsyncIterator[list[Piece]]:
        is_first, entry = True, log.current()
        async for pieces in batches:
            share.count(pieces)
            entry.count(pieces)
            if is_first and any(piece.prompt_read is None for piece in pieces):
                self.metrics.first_token.labels(model).observe(time.perf_counter() - accepted)
                is_first = False
            for piece in pieces:
                if piece.completion:
                    self.metrics.record(model, piece.completion, piece.decode_seconds)
            yield pieces


@contextmanager
def _with_statuses() -> Iterator[None]:
    try:
        yield
    except LongstrideError as error:
        if error.code not in _STATUSES:
            raise
        raise ApiError(str(error), _STATUSES[error.code], param=error.param, code=error.code) from None


def backend_of(lease: Lease) -> Backend:
    """Returns the session of a model that writes text, as one that was asked for "completion" does."""
    assert "completion" in lease.model.card.capabilities
    return cast(Backend, lease.session)
