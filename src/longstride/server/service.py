"""What every route shares: the backend once it has loaded, the queue limit and the metrics."""

import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace

from longstride.protocols import limits
from longstride.protocols.errors import ApiError
from longstride.protocols.responses_store import ResponseStore
from longstride.server.metrics import Metrics
from longstride.server.results import ResultMemory, Share
from longstride.server.settings import Settings
from longstride.server.uploads import Uploads
from longstride.session.backend import Backend, Generation
from longstride.session.events import Piece
from longstride.session.query import Query
from longstride.session.workers import Workers


class Service:
    def __init__(self, model: str, settings: Settings) -> None:
        self.settings = settings
        self.backend: Backend | None = None
        self.created = int(time.time())
        self.responses = ResponseStore()
        self.workers = Workers()
        self.uploads = Uploads()
        self.results = ResultMemory()
        self.metrics = Metrics(model, settings.max_queue)
        self.metrics.queue.set_function(lambda: self._queue_length)
        self._queue_length = 0

    def ready(self) -> Backend:
        if self.backend is None:
            raise ApiError("The model is still loading.", 503)
        return self.backend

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
    async def generate(self, query: Query, share: Share) -> AsyncIterator[Generation]:
        """The backend's answer, under the limits on the queue and on memory, and measured."""
        accepted = time.perf_counter()
        query = replace(query, max_sampled_tokens=limits.SAMPLED_PROMPT_TOKENS)
        with self.places(query.choices):
            async with self.ready().generate(query) as (started, batches):
                share.admit(query, started, self.ready().context)
                yield started, self._measured(batches, accepted, share)

    async def _measured(
        self, batches: AsyncIterator[list[Piece]], accepted: float, share: Share
    ) -> AsyncIterator[list[Piece]]:
        is_first = True
        async for pieces in batches:
            share.count(pieces)
            if is_first and any(piece.prompt_read is None for piece in pieces):
                self.metrics.first_token.observe(time.perf_counter() - accepted)
                is_first = False
            for piece in pieces:
                if piece.completion:
                    self.metrics.record(piece.completion, piece.decode_seconds)
            yield pieces
