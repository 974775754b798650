"""What the front and the replicas know of each other, and of whatever runs them."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any, Protocol

from longstride.errors import LongstrideError
from longstride.identity import Numerics
from longstride.loading.options import EngineOptions
from longstride.session.backend import Stats

# A machine that loses power closes no connection, and Ray takes about a minute to give it up.
HEARTBEAT = b""
HEARTBEAT_SECONDS = 2.0
SILENCE_SECONDS = 15.0


@dataclass(frozen=True)
class Description:
    """What a replica serves. Replicas with equal descriptions give the same answers."""

    order: str  # what it was told to load
    numerics: Numerics  # of the files that it found
    version: str  # Longstride's
    context: int
    has_chat_template: bool
    can_infill: bool
    adapters: dict[str | None, str] = field(hash=False)  # the digest of each, by its name
    vision: str | None = None  # the digest of its encoder, if it reads pictures


def order_of(model: str, options: EngineOptions) -> str:
    """Names the model and the options that decide its answers, leaving out those that only change speed."""
    model += f" at {options.revision}" if options.revision else ""
    if options.chat_template:
        model += f", template {sha256(options.chat_template.encode()).hexdigest()[:16]}"
    model += "" if options.mmproj == "auto" else f", mmproj {options.mmproj or 'none'}"
    model += "".join(f" with {name or 'lora'}={one}" for name, one in options.adapter_sources().items())
    return f"{model}, weights {options.weights}, kv {options.kv_format().name}, context {options.context}"


@dataclass(frozen=True, slots=True)
class Report:
    """Any message from a replica but a heartbeat. Each carries its counts, so few are lost if it dies."""

    result: Any  # or the error that ends the call
    stats: Stats
    serial: int  # orders the messages of all calls


class ReplicaLostError(LongstrideError):
    """The replica died or fell silent during a call."""


class ReplicaUnreachedError(ReplicaLostError):
    """The replica never took the call up, so the call is not to blame."""


class Fleet(Protocol):
    def replicas(self) -> dict[str, Description]:
        """Returns the replicas that take new calls, by name. A dead one may still be listed for a while."""

    def call(self, name: str, request: bytes) -> AsyncGenerator[bytes, None]:
        """Yields the messages of `Replica.serve`, or raises ReplicaLostError. Closing it cancels the call.

        If the named replica is away, the call may reach another, or wait until there is one.
        """
