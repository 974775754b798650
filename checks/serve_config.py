"""The example Serve config on a real cluster, and the command beside it. See docs/replicas.md."""

import os
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
import yaml

from tests.cluster.ray_nodes import ADDRESS, TOKEN, engines, open_to_others, tries_to_leave
from tests.cluster.streams import ENGINE, Keyed, hold_streams, seeded
from tests.server.harness import CHAT, COMMAND, MESSAGES, TIMEOUT, Server, body_for, eventually, text_of

pytest_plugins = ["tests.cluster.ray_fixtures"]

EXAMPLE = Path(__file__).parents[1] / "examples" / "ray-serve.yaml"


class Proxy(Keyed):
    """Serve's own port, and an application's prefix."""

    port = 8000

    def __init__(self):
        pass

    def open(self, path, *arguments, **options):
        return super().open(f"/llm{path}", *arguments, **options)

    def is_healthy(self):
        with suppress(ConnectionError):
            return self.send("/health", headers={}).status == 200


@pytest.fixture(scope="module")
def built(cluster, folder):
    """The example config, made small and quick. Its one replica leaves the head node a single CPU."""
    cluster.add_node(cpus=3)
    config = yaml.safe_load(EXAMPLE.read_text())
    [application] = config["applications"]
    application["route_prefix"] = "/llm"
    application["args"] |= {"model": str(folder), "drafters": "lookup", "cache_memory": "32MB"}
    application["runtime_env"] = {"env_vars": {"LONGSTRIDE_API_KEY": "sesame"}}
    [engine] = application["deployments"]
    engine["ray_actor_options"] = {"num_cpus": 2}
    quick = {"upscale_delay_s": 0, "metrics_interval_s": 0.2, "look_back_period_s": 1}
    engine["autoscaling_config"] |= {"min_replicas": 1, "max_replicas": 2, **quick}
    (path := cluster.folder / "serve.yaml").write_text(yaml.safe_dump(config))
    command = cluster.run(
        "from ray.serve.scripts import cli; cli()", "run", "--non-blocking", "--address", ADDRESS, path
    )
    assert command.wait(TIMEOUT) == 0, command.log.read_text()
    eventually((proxy := Proxy()).is_healthy)
    return proxy


def test_the_example_config_serves_the_same_answers(cluster, built, alone):
    for route, body in seeded(4, 20):
        assert text_of(route, built.post(route, body)) == text_of(route, alone.post(route, body))
    refused = built.send(MESSAGES, body_for(MESSAGES, "hi"), headers={})
    assert (refused.status, refused.json["error"]["type"]) == (401, "authentication_error")
    [replica] = engines(cluster.nodes[0], "longstride:")
    assert cluster.threads(replica) == 2


def test_the_command_removes_only_its_own_application(built, cluster, folder):
    with Server(folder, "--replicas", "1", "--ray-address", ADDRESS, *ENGINE, env=TOKEN) as server:
        assert len(engines(cluster.nodes[0])) == 1
        server.process.terminate()
        assert server.process.wait(TIMEOUT) == 0
    eventually(lambda: not engines(cluster.nodes[0]))
    assert built.post(CHAT, body_for(CHAT, "hi"))["choices"]


@pytest.mark.parametrize(
    ("replicas", "token", "code", "cause"),
    [
        ("1", TOKEN, 1, "There is no folder /no/model"),
        ("9", TOKEN, 2, "Too few CPUs"),
        ("1", {"RAY_AUTH_TOKEN": "wrong"}, 1, "Cannot join the Ray cluster"),
    ],
    ids=["model", "cpus", "token"],
)
def test_what_cannot_start_is_one_line(built, replicas, token, code, cause):
    command = [
        *COMMAND,
        "serve",
        "/no/model",
        "--port",
        "0",
        "--ray-address",
        ADDRESS,
        "--replicas",
        replicas,
    ]
    result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT, env=os.environ | token)
    assert (result.returncode, cause in result.stderr.splitlines()[-1]) == (code, True), result.stderr
    assert "Traceback" not in result.stderr


def test_the_example_config_scales_up_under_load(built, cluster):
    cluster.add_node(cpus=2)
    with ExitStack() as stack:
        opened = hold_streams(built, cluster, seeded(12), stack)
        built.wait_until(replicas=2, sequences_running=12)
        for connection in opened:
            connection.close()
        built.wait_idle()


def test_a_cluster_started_as_the_docs_say_stays_private(built):
    assert (open_to_others(), tries_to_leave()) == ([], 0)
