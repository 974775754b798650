"""A Serve deployment as a fleet."""

import asyncio
import contextvars
from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import Any

from ray.exceptions import RayError
from ray.serve.exceptions import DeploymentUnavailableError, RayServeException
from ray.serve.handle import DeploymentHandle
from ray.serve.request_router import RequestRouter

from longstride.cluster.fleet import Description, ReplicaLostError, ReplicaUnreachedError

_routers: dict[str, RequestRouter] = {}  # by application


def register(router: RequestRouter) -> None:
    """Remembers a router. Serve makes it itself, and tells only the router which replicas there are."""
    _routers[router.app_name] = router


class RayFleet:
    def __init__(self, handle: DeploymentHandle[Any]) -> None:
        self._handle = handle.options(method_name="serve", stream=True)

    def replicas(self) -> dict[str, Description]:
        router = _routers.get(self._handle.app_name)
        running = list(router.curr_replicas.values()) if router else []  # at once: it has a thread of its own
        return {replica.replica_id.unique_id: replica.replica_metadata["description"] for replica in running}

    async def call(self, name: str, request: bytes) -> AsyncGenerator[bytes, None]:
        # Calls made within one HTTP request of Serve's would share its id, and the router would mix them up.
        response: Any = contextvars.Context().run(self._handle.remote, name, request)
        has_ended = False
        try:
            async for message in response:
                yield message
            has_ended = True
        except DeploymentUnavailableError as error:
            raise ReplicaUnreachedError("the deployment has failed") from error
        except (RayError, RayServeException) as error:
            raise ReplicaLostError(f"Ray reports {type(error).__name__}") from error
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise ReplicaLostError("Ray cancelled the call") from None
        finally:
            if not has_ended:
                with suppress(Exception):  # it raises what the call failed with
                    response.cancel()
