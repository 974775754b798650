"""The backend that puts replicas behind the server's interface."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from longstride.cluster.affinity import marks_of
from longstride.cluster.dispatch import Dispatcher
from longstride.cluster.jobs import GenerationJob, Job
from longstride.cluster.roster import Roster
from longstride.protocols.errors import ApiError
from longstride.session.backend import Generation, Stats
from longstride.session.delivery import EventQueue
from longstride.session.events import Piece, join_pieces
from longstride.session.models import Models
from longstride.session.plan import Card, generating
from longstride.session.query import Prompt, Query
from longstride.session.workers import Workers, size_of


class ClusterBackend:
    def __init__(self, model: str, roster: Roster) -> None:
        """Serves `model` from the roster's replicas. The roster must have met one."""
        assert roster.description is not None
        self.name = model
        self.context = roster.description.context
        self.has_chat_template = roster.description.has_chat_template
        self._can_infill, self._adapters = roster.description.can_infill, roster.description.adapters
        self._sees = roster.description.vision is not None
        self._roster = roster
        self._dispatcher = Dispatcher(roster)
        self._workers = Workers()
        self._relays: dict[asyncio.Task[None], EventQueue[Any]] = {}
        self._loop: asyncio.AbstractEventLoop | None = None
        self._closed = False

    def as_models(self) -> Models:
        """Returns what a server of this one model takes."""
        card = Card(
            capabilities=generating(self.has_chat_template, self._can_infill, self._sees),
            context=self.context,
            adapters=tuple(filter(None, self._adapters)),
        )
        return Models.holding(self.name, card, self)

    @asynccontextmanager
    async def generate(self, query: Query) -> AsyncIterator[Generation]:
        marks = await self._workers.run(
            partial(marks_of, query, self._adapters.get(query.lora)), size_of(query.prompts[0])
        )
        async with aclosing(self._batches(GenerationJob(query, marks))) as batches:
            started, *early = await anext(batches)
            yield started, _joined(early, batches)

    def check_health(self) -> None:
        if not self._roster.usable():
            raise ApiError("No replica is available.", 503)

    async def tokenize(self, prompt: Prompt) -> list[int]:
        tokens: list[int] = await self._result(Job("tokenize", prompt))
        return tokens

    async def detokenize(self, tokens: list[int]) -> str:
        text: str = await self._result(Job("detokenize", tokens))
        return text

    async def stats(self) -> Stats:
        return replace(await self._roster.stats(), failovers=self._dispatcher.failovers)

    def close(self) -> None:
        """Closes the backend, from any thread. Queries in progress fail with a 503."""
        self._closed = True
        if self._loop is not None:
            with suppress(RuntimeError):  # the loop has closed, so nobody is waiting
                self._loop.call_soon_threadsafe(self._fail_all)

    async def _result(self, job: Job) -> Any:
        [[result]] = [batch async for batch in self._batches(job)]
        return result

    async def _batches(self, job: Job) -> AsyncGenerator[list[Any], None]:
        """Yields the job's results in batches: all that have come since it was last asked.

        Ray would buffer a stream without limit. So a relay reads it as it comes, and cancels the call once
        the queue is full. When the reader is back, the job goes on as it would after a replica's loss.
        """
        self._loop = asyncio.get_running_loop()
        queue: EventQueue[Any] = EventQueue()
        relay = self._start_relay(job, queue)
        try:
            while True:
                if queue.full and job.unfinished:
                    relay = self._start_relay(job, queue)
                results = await queue.take()
                is_last = not job.unfinished
                failures = [result for result in results if isinstance(result, Exception)]
                if news := [result for result in results if not isinstance(result, Exception)]:
                    yield news
                if is_last:
                    return
                if failures:
                    raise failures[0]
        finally:
            if job.unfinished:  # otherwise the call is about to end by itself
                relay.cancel()

    def _start_relay(self, job: Job, queue: EventQueue[Any]) -> asyncio.Task[None]:
        if self._closed:
            raise _shutting_down()
        relay = asyncio.create_task(self._relay(job, queue))
        self._relays[relay] = queue
        relay.add_done_callback(self._relays.pop)
        return relay

    async def _relay(self, job: Job, queue: EventQueue[Any]) -> None:
        try:
            async with aclosing(self._dispatcher.run(job)) as results:
                async for result in results:
                    for event in job.events(result):
                        queue.put(event)
                    if queue.full:
                        return
        except Exception as error:
            queue.put(error)

    def _fail_all(self) -> None:
        for relay, queue in self._relays.items():
            relay.cancel()
            queue.put(_shutting_down())


async def _joined(early: list[Piece], later: AsyncIterator[list[Piece]]) -> AsyncIterator[list[Piece]]:
    if early:
        yield join_pieces(early)
    async for pieces in later:
        yield join_pieces(pieces)


def _shutting_down() -> ApiError:
    return ApiError("The server is shutting down.", 503)
