"""Sees a job through, on as many replicas as it takes."""

import logging
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from longstride.cluster.affinity import Affinity
from longstride.cluster.fleet import ReplicaLostError, ReplicaUnreachedError
from longstride.cluster.jobs import Job
from longstride.cluster.roster import Roster
from longstride.protocols.errors import ApiError

_log = logging.getLogger("longstride")

_WAIT_SECONDS = 120.0  # for Ray to start a replica, and for that to load a large model
# The request may be what kills them.
_MAX_LOSSES_IN_A_ROW = 3  # with no new token between
_MAX_LOSSES = 8


class Dispatcher:
    def __init__(self, roster: Roster) -> None:
        self.failovers = 0
        self._roster = roster
        self._affinity = Affinity()
        self._running: set[Job] = set()

    async def run(self, job: Job) -> AsyncGenerator[Any, None]:
        """Yields each result that is news, once the job has recorded it. A closed run can be begun again."""
        losses = in_a_row = 0
        deadline = time.monotonic() + _WAIT_SECONDS
        while job.unfinished:
            job.replica = name = await self._choose(job, deadline)
            self._running.add(job)
            try:
                async with aclosing(self._roster.call(name, *job.call())) as results:
                    async for result in results:
                        if job.record(result):
                            in_a_row = in_a_row if job.is_only_progress(result) else 0
                            yield result
                if job.unfinished:
                    raise ReplicaLostError("it ended a call early")
            except ReplicaUnreachedError:
                pass
            except ReplicaLostError as error:
                if not job.unfinished:
                    return
                self.failovers += 1
                losses, in_a_row = losses + 1, in_a_row + 1
                deadline = time.monotonic() + _WAIT_SECONDS
                _log.warning("A request has lost replica %s: %s.", name, error)
                if in_a_row >= _MAX_LOSSES_IN_A_ROW or losses >= _MAX_LOSSES:
                    message = f"{losses} replicas were lost while they ran this request, so it is given up."
                    raise ApiError(message, 500) from None
            except ApiError as error:
                if error.status == 500:
                    _log.error("A request failed on replica %s, whose log has the cause: %s", name, error)
                raise
            finally:
                self._running.discard(job)

    async def _choose(self, job: Job, deadline: float) -> str:
        while time.monotonic() < deadline:
            if loads := dict.fromkeys(self._roster.usable(), 0):
                for other in self._running:
                    if other.replica in loads:
                        loads[other.replica] += other.unfinished
                self._affinity.keep_only(self._roster.listed())
                return self._affinity.choose(job.marks, loads, job.replica)
            await self._roster.wait()
        raise ApiError(f"No replica has been available for {_WAIT_SECONDS:g} s.", 503)
