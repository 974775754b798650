"""What the front and the replicas know of each other, and of whatever runs them."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Any, Protocol

from longstride.errors import LongstrideError
from longstride.loading.options import EngineOptions
from longstride.server.backend import Stats

# A machine that loses power closes no connection, and Ray takes about a minute to give it up.
HEARTBEAT = b""
HEARTBEAT_SECONDS = 2.0
SILENCE_SECONDS = 15.0


@dataclass(frozen=True)
class Description:
    """Replicas with equal descriptions give the same answers."""

    order: str  # what it was told to load
    digest: str  # of the files that it found
    version: str  # Longstride's
    context: int
    has_chat_template: bool


def order_of(model: str, options: EngineOptions) -> str:
    """Leaves out the options that only change speed."""
    return f"{model}, weights {options.weights}, context {options.context}"


@dataclass(frozen=True, slots=True)
class Report:
    """A replica's every message, bar heartbeats. Each has its counts, so that few are lost with it."""

    result: Any  # or the error that ends the call
    stats: Stats
    serial: int  # orders the messages of all calls


class ReplicaLostError(LongstrideError):
    """The replica died or fell silent during a call."""


class ReplicaUnreachedError(ReplicaLostError):
    """The replica never took the call up, so the call is not to blame."""


class Fleet(Protocol):
    def replicas(self) -> dict[str, Description]:
        """Those that take new calls, by name. One that has died may still be listed for a while."""

    def call(self, name: str, request: bytes) -> AsyncGenerator[bytes, None]:
        """The messages of `Replica.serve`, or ReplicaLostError. Closing the generator cancels the call.

        If the named replica is away, the call may reach another, or wait until there is one.
        """
