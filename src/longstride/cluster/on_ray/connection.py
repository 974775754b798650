"""Starts a private Ray on this machine, or joins a cluster."""

import logging
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psutil  # type: ignore[import-untyped, unused-ignore]
import ray

from longstride.cluster.on_ray.privacy import without_usage_reporter
from longstride.errors import LongstrideError

_CONNECT_SECONDS = 5
_OBJECT_STORE_BYTES = 256 << 20  # only long prompts pass through it, and the default is 30% of memory


@contextmanager
def private_ray() -> Iterator[None]:
    try:
        with without_usage_reporter():
            # With no TPUs declared, Ray would look for some, and ask a metadata service about any it found.
            _init(
                "local",
                include_dashboard=False,
                num_gpus=0,
                resources={"TPU": 0},
                object_store_memory=_OBJECT_STORE_BYTES,
            )
        yield
    finally:
        started = psutil.Process().children(recursive=True)
        try:
            ray.shutdown()
        finally:  # Ray's workers and agents would outlive their node by some seconds
            for process in started:
                with suppress(psutil.Error):
                    process.kill()


@contextmanager
def joined_ray(address: str) -> Iterator[None]:
    try:
        if address != "auto":  # Ray would go on trying for minutes
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
        _init(address)
    except (RuntimeError, ray.exceptions.RayError) as error:  # another version, or no token
        raise LongstrideError(f"Cannot join the Ray cluster at {address}: {error}") from error
    except (OSError, OverflowError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", None) or error).partition(". ")[0].rstrip(".")
        raise LongstrideError(
            f"Cannot join the Ray cluster at {address}: {cause}. Run this on one of its nodes."
        ) from error
    try:
        yield
    finally:
        ray.shutdown()


def _init(address: str, **options: Any) -> None:
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address, namespace="longstride", log_to_driver=False, logging_level=logging.ERROR, **options)
    except SystemExit:  # from the handler that Ray puts in place of ours
        signal.signal(signal.SIGTERM, on_sigterm)
        signal.raise_signal(signal.SIGTERM)
        raise
    finally:
        signal.signal(signal.SIGTERM, on_sigterm)
