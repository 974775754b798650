"""Drops connections that do nothing. Uvicorn waits for ever for headers, and for a closed one to be read."""

import resource
import time
from typing import Any

import uvicorn

from longstride.protocols import limits

_TICKS_BETWEEN_SWEEPS = 5  # uvicorn ticks ten times a second


class SweepingServer(uvicorn.Server):
    """A connection is idle while the server is neither working on its request nor writing its reply.

    When there are too many connections, those idle longest go first, so that a new client always gets in.
    """

    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._capacity = min(limits.CONNECTIONS, files * 3 // 4) if files > 0 else limits.CONNECTIONS
        # By connection and its latest request, oldest first.
        self._idle_since: dict[tuple[Any, Any], float] = {}

    async def on_tick(self, counter: int) -> bool:
        if counter % _TICKS_BETWEEN_SWEEPS == 0:
            self._sweep()
        return await super().on_tick(counter)

    def _sweep(self) -> None:
        now, connections = time.monotonic(), list[Any](self.server_state.connections)
        idle = {(each, each.cycle) for each in connections if _is_done(each) or each.cycle.more_body}
        known = {key: since for key, since in self._idle_since.items() if key in idle}
        excess = len(connections) - self._capacity
        for (connection, _), since in known.items():
            # An upload has limits of its own, and a refusal that names them.
            if excess > 0 or (_is_done(connection) and now - since > limits.IDLE_SECONDS):
                connection.transport.abort()
                excess -= 1
        self._idle_since = known | dict.fromkeys(idle - known.keys(), now)


def _is_done(connection: Any) -> bool:
    """Whether it has had its last reply, or has yet to send a request's headers."""
    cycle = connection.cycle
    return cycle is None or cycle.response_complete or connection.transport.is_closing()
