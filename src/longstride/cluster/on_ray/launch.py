"""The replicas of `longstride serve`, from their start to their removal. Its own process is the front."""

import logging
import re
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from ray import serve
from ray._private.state import available_resources_per_node
from ray.serve.schema import ApplicationStatus

from longstride.cluster.backend import ClusterBackend
from longstride.cluster.fleet import order_of
from longstride.cluster.on_ray.connection import joined_ray, private_ray
from longstride.cluster.on_ray.deployments import bind_engines
from longstride.cluster.on_ray.fleet import RayFleet
from longstride.cluster.placement import threads_for
from longstride.cluster.roster import Roster
from longstride.errors import LongstrideError, ModelError, OptionError
from longstride.loading.options import EngineOptions
from longstride.session.models import Models

_POLL_SECONDS = 0.2
_FREEING_SECONDS = 1  # for the CPUs of a deleted application to show as free
_OUR_ERROR = re.compile(r"longstride\.errors\.(\w+): (.*)")


@contextmanager
def launch(
    name: str, model: str, options: EngineOptions, replicas: int, ray_address: str | None, http_address: str
) -> Iterator[Models]:
    """Starts the replicas. `name` is the model as the user wrote it, and `model` as they find it."""
    # The same for a server that is started again, so that it replaces what a killed one left behind.
    application = re.sub(r"[^\w.]+", "-", f"longstride-{socket.gethostname()}-{http_address}")
    logging.getLogger("ray.serve").disabled = True
    with ExitStack() as stack:
        stack.enter_context(private_ray() if ray_address is None else joined_ray(ray_address))
        if application in serve.status().applications:
            serve.delete(application)
            time.sleep(_FREEING_SECONDS)
        free = [int(node.get("CPU", 0)) for node in available_resources_per_node().values()]
        cpus = threads_for(replicas, options.threads, free)
        threads = options.threads or f"the physical cores in {cpus} CPUs"
        print(f"Starting replicas: {replicas}. Threads for each: {threads}.", file=sys.stderr)

        if ray_address is not None:
            stack.callback(_remove, application)
        serve.start(proxy_location="Disabled")  # no effect on a Serve that is running
        target = serve.RunTarget(bind_engines(model, options, replicas, cpus), application, route_prefix=None)
        [handle] = serve.run_many([target], wait_for_applications_running=False)
        fleet = RayFleet(handle)
        while len(fleet.replicas()) < replicas:
            _check_start(application)
            time.sleep(_POLL_SECONDS)
        if len(set(fleet.replicas().values())) > 1:
            raise ModelError(f"The nodes differ in the files of {name}, or in their version of Longstride.")
        roster = Roster(fleet, order_of(model, options))
        roster.listed()
        yield stack.enter_context(closing(ClusterBackend(name, roster).as_models()))


def _check_start(application: str) -> None:
    """Raises at a replica's first failure to start. Serve would retry a model that can never load."""
    status = serve.status().applications.get(application)
    if status is None:
        raise LongstrideError(f"The Serve application {application} was deleted as it started.")
    message = "\n".join(deployment.message for deployment in status.deployments.values())
    if errors := _OUR_ERROR.findall(message):
        kind, cause = errors[-1]
        raise (OptionError if kind == OptionError.__name__ else ModelError)(
            f"A replica cannot start. {cause}"
        )
    if status.status == ApplicationStatus.DEPLOY_FAILED:
        raise LongstrideError(f"The replicas cannot start. Ray says: {message or status.message}")


def _remove(application: str) -> None:
    """Deletes the application, and a Serve left with no proxy: it is ours, and would give others no HTTP."""
    if application in serve.status().applications:
        serve.delete(application)
    status = serve.status()
    if not (status.applications or status.proxies):
        serve.shutdown()
