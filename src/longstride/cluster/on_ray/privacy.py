"""Closes what Ray leaves open and has no setting for. If Ray renames these parts, nothing starts."""

from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

import ray
from ray._common.network_utils import build_address, is_localhost
from ray._common.tls_utils import add_port_to_grpc_server


def without_usage_reporter() -> AbstractContextManager[Any]:
    """Keeps Ray from starting its usage reporter. It starts even with the dashboard and the reports off,
    and asks the clouds' metadata services where it is."""
    return patch("ray._private.node.Node.start_api_server")


def keep_replica_on_loopback() -> None:
    """Binds to loopback the gRPC port that Serve would open on every interface for each replica."""
    if is_localhost(host := ray.util.get_node_ip_address()):
        patch(
            "ray.serve._private.replica.add_port_to_grpc_server",
            lambda server, _: add_port_to_grpc_server(server, build_address(host, 0)),
        ).start()
