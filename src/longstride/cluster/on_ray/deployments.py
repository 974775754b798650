"""The two Serve deployments. Configs name them, so the names are public."""

import asyncio
import os
import sys
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from typing import Any

import ray
from ray import serve
from ray.serve.config import RequestRouterConfig
from ray.serve.handle import DeploymentHandle
from starlette.types import ASGIApp, Receive, Scope, Send

from longstride import machine
from longstride.cluster.backend import ClusterBackend
from longstride.cluster.fleet import Description, order_of
from longstride.cluster.on_ray.fleet import RayFleet
from longstride.cluster.on_ray.privacy import keep_replica_on_loopback
from longstride.cluster.on_ray.router import AddressRouter
from longstride.cluster.placement import cores_for
from longstride.cluster.replica import Replica
from longstride.cluster.roster import Roster
from longstride.loading.options import EngineOptions
from longstride.server.app import make_app
from longstride.server.process import SWITCH_SECONDS
from longstride.server.service import Service
from longstride.server.settings import Settings

_OF_BOTH: dict[str, Any] = {
    "max_ongoing_requests": 1 << 21,  # Serve's 5 would cap the batch. The front's queue is the only limit
    "graceful_shutdown_wait_loop_s": 0.2,
    "health_check_period_s": 2,
    "logging_config": {"enable_access_log": False},
}


def bind_engines(
    model: str, options: EngineOptions, replicas: int = 1, cpus: int | None = None
) -> serve.Application:
    """Binds the replicas. Each reserves a CPU for each of its threads or, if those are not set, `cpus`."""
    engines = serve.deployment(
        Engine,
        num_replicas=replicas,
        ray_actor_options={"num_cpus": options.threads or cpus},
        request_router_config=RequestRouterConfig(request_router_class=AddressRouter),
        **_OF_BOTH,
    )
    return engines.bind(model, options)


def bind_front(
    model: str, options: EngineOptions, settings: Settings, engines: serve.Application
) -> serve.Application:
    """Binds the front to its engines. It runs on the head node, since streams end with their front."""
    on_head = {"num_cpus": 0, "resources": {"node:__internal_head__": 0.001}}
    front = serve.deployment(serve.ingress()(Front), name="Front", ray_actor_options=on_head, **_OF_BOTH)
    application: serve.Application = front.bind(model, order_of(model, options), settings, engines)
    return application


class Engine:
    def __init__(self, model: str, options: EngineOptions) -> None:
        keep_replica_on_loopback()
        sys.setswitchinterval(SWITCH_SECONDS)
        # A config may have changed what it reserves.
        context = ray.get_runtime_context()
        cpus = context.get_assigned_resources().get("CPU", 0)
        if options.threads is None:
            [node] = [node for node in ray.nodes() if node["NodeID"] == context.get_node_id()]
            cpus = cores_for(cpus, node["Resources"]["CPU"], machine.usable_threads())
        name = serve.get_replica_context().replica_id.unique_id
        self._replica = Replica(name, model, replace(options, threads=max(1, int(cpus))))

    def __del__(self) -> None:
        """Finishes writing to the disk cache. Serve calls it once the replica has drained."""
        if hasattr(self, "_replica") and (disk := self._replica.session.engine.disk):
            disk.flush()

    async def record_replica_metadata(self) -> dict[str, Description]:
        return {"description": self._replica.description}

    async def serve(self, addressee: str, request: bytes) -> AsyncGenerator[bytes, None]:
        async with aclosing(self._replica.serve(addressee, request)) as messages:
            async for message in messages:
                yield message


class Front:
    async def __init__(  # type: ignore[misc]  # Serve awaits it, on the loop that takes the requests
        self, model: str, order: str, settings: Settings, engines: DeploymentHandle[Any]
    ) -> None:
        keep_replica_on_loopback()
        if settings.api_key is None:
            settings = replace(settings, api_key=os.environ.get("LONGSTRIDE_API_KEY") or None)
        self._service = Service([model], settings)
        self._loading = asyncio.create_task(self._load(model, Roster(RayFleet(engines), order)))

    def __serve_build_asgi_app__(self) -> ASGIApp:
        app = make_app(self._service)

        async def below_route_prefix(scope: Scope, receive: Receive, send: Send) -> None:
            if prefix := scope.get("root_path"):
                scope = {**scope, "path": scope["path"].removeprefix(prefix), "root_path": ""}
            await app(scope, receive, send)

        return below_route_prefix

    async def _load(self, model: str, roster: Roster) -> None:
        while not roster.usable():
            await roster.wait()
        self._service.models = ClusterBackend(model, roster).as_models()
