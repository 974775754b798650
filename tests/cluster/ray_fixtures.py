"""The fixtures of scenarios that start Ray."""

import pytest

from tests.cluster.isolation import is_isolated
from tests.cluster.ray_nodes import Cluster, kill
from tests.cluster.streams import ENGINE
from tests.server import harness
from tests.server.harness import Server
from tests.support.models import random_model


@pytest.fixture(scope="module", autouse=True)
def _isolated():
    assert is_isolated(), "run these with: python -m tests.cluster.isolation FILE"


@pytest.fixture(scope="module", autouse=True)
def _patient():
    """Ray starts dozens of processes, on cores that other tests are using."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(harness, "TIMEOUT", 3 * harness.TIMEOUT)
        yield


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return random_model(tmp_path_factory.mktemp("model"), max_position_embeddings=8192)


@pytest.fixture(scope="module")
def alone(folder):
    """The answers to expect."""
    with Server(folder, "--threads", "1", *ENGINE) as server:
        yield server


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """With no node yet."""
    cluster = Cluster(tmp_path_factory.mktemp("cluster"))
    yield cluster
    for node in cluster.nodes:
        kill(node)
