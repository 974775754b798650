"""The front's line to the replicas: which of them it may use, and what they have counted."""

import asyncio
import logging
import pickle
from collections import Counter
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any

from longstride.cluster.fleet import (
    HEARTBEAT,
    SILENCE_SECONDS,
    Description,
    Fleet,
    ReplicaLostError,
    ReplicaUnreachedError,
    Report,
)
from longstride.session.backend import Stats

_log = logging.getLogger("longstride")

_PING_SECONDS = 1.0  # well within what a scraper of /metrics waits
_PAUSE_SECONDS = 0.1


class Roster:
    def __init__(self, fleet: Fleet, order: str) -> None:
        self.description: Description | None = None  # the first replica's, which all others must match
        self._fleet = fleet
        self._order = order
        self._doubted: dict[str, asyncio.Task[None]] = {}
        self._strangers: set[str] = set()
        self._reports: dict[str, tuple[int, Stats]] = {}  # the latest of every replica that there has been

    def usable(self) -> list[str]:
        return [name for name in self.listed() if name not in self._doubted]

    def listed(self) -> list[str]:
        """Lists the replicas that serve this model. During an update, others belong to another front."""
        ours = {name: one for name, one in self._fleet.replicas().items() if one.order == self._order}
        self.description = self.description or next(iter(ours.values()), None)
        for name, one in ours.items():
            if one != self.description and name not in self._strangers:
                self._strangers.add(name)
                _log.warning(
                    "Replica %s is not used: its model files or its Longstride are not the first one's.", name
                )
        return [name for name in ours if name not in self._strangers]

    async def wait(self) -> None:
        """Waits a short while for a replica to become usable."""
        if not self._fleet.replicas():
            await self._ping("")  # a call that waits in the fleet is what makes it scale up from none
        await asyncio.sleep(_PAUSE_SECONDS)

    async def call(self, name: str, method: str, *arguments: object) -> AsyncGenerator[Any, None]:
        """Yields a replica's results. One that is lost gets no more work until it has answered a ping."""
        try:
            async with aclosing(self._call(name, method, *arguments)) as results:
                async for result in results:
                    yield result
        except ReplicaLostError:
            if name not in self._doubted:
                self._doubted[name] = asyncio.create_task(self._settle_doubt(name))
            raise

    async def stats(self) -> Stats:
        """Sums the replicas' stats. Levels are of the usable ones; counts include the gone, so never fall."""
        usable = self.usable()
        await asyncio.gather(*map(self._ping, usable))
        ever = [stats for _, stats in self._reports.values()]
        now = [self._reports[name][1] for name in usable if name in self._reports]
        drafted, accepted, steps = Counter[str](), Counter[str](), Counter[tuple[str, str]]()
        for stats in ever:
            drafted.update(stats.drafted)
            accepted.update(stats.accepted)
            steps.update(stats.drafter_steps)
        return Stats(
            running=sum(stats.running for stats in now),
            waiting=sum(stats.waiting for stats in now),
            prefill_read=sum(stats.prefill_read for stats in now),
            prefill_total=sum(stats.prefill_total for stats in now),
            pages_used=sum(stats.pages_used for stats in now),
            pages_cached=sum(stats.pages_cached for stats in now),
            pages_free=sum(stats.pages_free for stats in now),
            preemptions=sum(stats.preemptions for stats in ever),
            generated_tokens=sum(stats.generated_tokens for stats in ever),
            decode_steps=sum(stats.decode_steps for stats in ever),
            drafted=dict(drafted),
            accepted=dict(accepted),
            drafter_steps=dict(steps),
            replicas=len(usable),
        )

    async def _call(self, name: str, method: str, *arguments: object) -> AsyncGenerator[Any, None]:
        silent: type[ReplicaLostError] = ReplicaUnreachedError
        async with aclosing(self._fleet.call(name, pickle.dumps((method, *arguments)))) as messages:
            while True:
                try:
                    async with asyncio.timeout(SILENCE_SECONDS):
                        message = await anext(messages, None)
                except TimeoutError:
                    raise silent(f"it has been silent for {SILENCE_SECONDS:g} s") from None
                if message is None:
                    return
                silent = ReplicaLostError
                if message != HEARTBEAT:
                    yield self._read(name, pickle.loads(message))

    def _read(self, name: str, report: Report) -> Any:
        if isinstance(report.result, ReplicaUnreachedError):  # from another replica, with that one's counts
            raise report.result
        if name not in self._reports or self._reports[name][0] < report.serial:
            self._reports[name] = report.serial, report.stats
        if isinstance(report.result, Exception):
            raise report.result
        return report.result

    async def _ping(self, name: str) -> bool:
        with suppress(ReplicaLostError, TimeoutError):
            async with asyncio.timeout(_PING_SECONDS):
                return bool([_ async for _ in self._call(name, "ping")])
        return False

    async def _settle_doubt(self, name: str) -> None:
        try:
            while name in self._fleet.replicas() and not await self._ping(name):
                await asyncio.sleep(_PAUSE_SECONDS)
        finally:
            del self._doubted[name]
