"""The server over several engines. `build_app` is public; the submodules are internal.

One front takes every request. It holds the queue, the key and the metrics, chooses a replica, and keeps the
tokens of each answer, so that another replica can finish it. Ray Serve places, checks and restarts the
replicas, and carries the messages. Only `on_ray/` imports it, and the rest sees it as a `Fleet`.
"""

from collections.abc import Mapping
from typing import Any

__all__ = ["build_app"]


def build_app(arguments: Mapping[str, object]) -> Any:
    """Builds a `ray.serve.Application`, whose deployments are `Front` and `Engine`.

    The arguments are `model` and those flags of `longstride serve` that are not Serve's own business.
    """
    from longstride.cluster.arguments import read_arguments
    from longstride.cluster.loading import require_ray

    model, options, settings = read_arguments(arguments)
    require_ray()
    from longstride.cluster.on_ray.deployments import bind_engines, bind_front

    return bind_front(model, options, settings, bind_engines(model, options))
