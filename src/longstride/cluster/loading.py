"""`longstride serve --replicas`, up to where Ray is imported."""

import os
import re
import secrets
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from longstride import machine
from longstride.errors import OptionError
from longstride.loading.options import EngineOptions
from longstride.loading.preparing import record_model
from longstride.session.models import Models

_MAX_REPLICAS = 1024


def require_ray() -> None:
    if not (find_spec("ray") and find_spec("fastapi")):  # the second comes only with ray[serve]
        raise OptionError("Replicas need Ray Serve. Install the ray extra: pip install '.[ray]'")


def replicas_loader(
    model: str, options: EngineOptions, replicas: int, ray_address: str | None
) -> Callable[[str], AbstractContextManager[Models]]:
    """Checks the options, and returns what `process.serve` loads its model with."""
    if not 1 <= replicas <= _MAX_REPLICAS:
        raise OptionError(f"--replicas must be from 1 to {_MAX_REPLICAS}, not {replicas}.")
    if ray_address is not None and not re.fullmatch(r"auto|([\w.-]+|\[[\da-fA-F:.]+\]):\d{1,5}", ray_address):
        raise OptionError(f"--ray-address must be the head node's HOST:PORT, or auto, not {ray_address!r}.")
    require_ray()
    if ray_address is None:
        options = replace(options, threads=options.threads or max(1, machine.usable_threads() // replicas))
    if (draft := options.named_draft()) is not None:
        options = replace(options, draft=_from_anywhere(os.fspath(draft)))
    if (mmproj := options.named_mmproj()) is not None:
        options = replace(options, mmproj=_from_anywhere(os.fspath(mmproj)))
    sources = options.adapter_sources()
    options = options.with_adapters({name: _from_anywhere(os.fspath(one)) for name, one in sources.items()})

    def load(http_address: str) -> AbstractContextManager[Models]:
        each = _prepare(model, options, replicas) if ray_address is None else options
        _set_environment(is_private=ray_address is None)
        from longstride.cluster.on_ray.launch import launch

        return launch(model, _from_anywhere(model), each, replicas, ray_address, http_address)

    return load


def _prepare(model: str, options: EngineOptions, replicas: int) -> EngineOptions:
    """Downloads once for all of this machine's replicas, and refuses a bad model before Ray starts.

    They start together, so each sees memory that the others will need. They get an automatic drafter only
    if it fits into an equal share.
    """
    recording = record_model(model, options, progress=True, available=machine.available_memory() // replicas)
    recording.checkpoint.close()
    return replace(options, draft="none") if options.draft == "auto" and not recording.drafter else options


def _from_anywhere(model: str) -> str:
    """Makes a path absolute, since a replica has another working directory. It may end in `:QUANT`."""
    is_path = Path(model).exists() or (":" in model and Path(model.rpartition(":")[0]).exists())
    return str(Path(model).absolute()) if model and is_path else model


def _set_environment(*, is_private: bool) -> None:
    """Sets the variables that Ray reads as it is imported, and that its processes inherit."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # On Linux too, this makes loopback our address. Ray would otherwise ask for the route to a public one.
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    os.environ["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] = "0"  # under `uv run`, it would upload the working directory
    if is_private:  # Ray's ports run any code that they are sent, and other users can reach loopback
        os.environ["RAY_AUTH_MODE"] = "token"
        os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
