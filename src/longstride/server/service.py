"""What every route shares: the backend once it has loaded, the queue limit and the metrics."""

import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager

from longstride.server.backend import Backend, Event, Finished, Query, Started
from longstride.server.errors import ApiError
from longstride.server.metrics import Metrics
from longstride.server.settings import Settings
from longstride.server.workers import Workers


class Service:
    def __init__(self, model: str, settings: Settings) -> None:
        self.settings = settings
        self.backend: Backend | None = None
        self.created = int(time.time())
        self.workers = Workers()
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

    async def generate(self, query: Query) -> AsyncGenerator[list[Event], None]:
        """The backend's events, under the queue limit and measured."""
        accepted: float | None = time.perf_counter()
        with self.places(query.choices):
            async with aclosing(self.ready().generate(query)) as batches:
                [started] = await anext(batches)
                assert isinstance(started, Started)
                yield [started]
                async for events in batches:
                    if accepted is not None:
                        self.metrics.first_token.observe(time.perf_counter() - accepted)
                        accepted = None
                    for event in events:
                        if isinstance(event, Finished):
                            self.metrics.record(event, started.prompt_tokens[event.index // query.params.n])
                    yield events
