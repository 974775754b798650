"""Scenarios on real Ray clusters. `test_on_ray.py` runs them in this order, in namespaces of their own."""

import os
import signal
import subprocess
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import psutil
import pytest
import yaml

from longstride.cli.dashboard.source import Source
from tests.cli.test_top import until, watch
from tests.cluster.ray_nodes import (
    ADDRESS,
    TOKEN,
    Cluster,
    engines,
    is_isolated,
    kill,
    living,
    open_to_others,
    tries_to_leave,
)
from tests.server.harness import (
    CHAT,
    COMMAND,
    MESSAGES,
    ROUTES,
    TIMEOUT,
    Reply,
    Server,
    body_for,
    eventually,
    streamed_text,
    text_of,
    user,
)
from tests.support.models import random_model

KEY = {"x-api-key": "sesame"}
EXAMPLE = Path(__file__).parents[2] / "examples" / "ray-serve.yaml"
ENGINE = ("--drafters", "lookup")


class Keyed(Server):
    def open(self, path, body=None, *, headers=KEY, **options):
        return super().open(path, body, headers=headers, **options)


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


@pytest.fixture(scope="module", autouse=True)
def _isolated():
    assert is_isolated(), "these run only through test_on_ray.py"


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
    cluster = Cluster(tmp_path_factory.mktemp("cluster"))
    cluster.add_node(cpus=3)
    yield cluster
    for node in cluster.nodes:
        kill(node)


@pytest.fixture(scope="module")
def built(cluster, folder):
    """The example config, made small and quick. Its one replica leaves the head node a single CPU."""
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


@pytest.fixture(scope="module")
def served(cluster, built, folder):
    """A replica on each of two nodes, beside that other application."""
    cluster.add_node(cpus=1)
    flags = ("--replicas", "2", "--ray-address", ADDRESS, "--api-key", "sesame", "--max-queue", "16")
    with Keyed(folder, *flags, *ENGINE, env=TOKEN) as server:
        assert [len(engines(node)) for node in cluster.nodes] == [1, 1]
        yield server


def seeded(count, max_tokens=150):
    """Requests of every protocol, some of them under a grammar or with logprobs."""
    extras = [
        {"logprobs": True},
        {"frequency_penalty": 1},
        {},
        {"structured_outputs": {"regex": "[a-zé]{200}"}},
    ]
    return [
        (
            ROUTES[n % 4],
            body_for(ROUTES[n % 4], f"{n}?", max_tokens, seed=n, ignore_eos=True, **extras[n % 4]),
        )
        for n in range(count)
    ]


def hold_streams(server, cluster, requests, stack):
    """Returns their responses once each client has had some text, and no answer can end."""
    cluster.hold_answers_at(4)
    stack.callback(cluster.open_gate)
    before = server.metrics()["time_to_first_token_seconds_count"]
    opened = [server.open(route, body | {"stream": True}) for route, body in requests]
    for connection in opened:
        stack.enter_context(closing(connection))
    server.wait_until(sequences_running=len(opened), time_to_first_token_seconds_count=before + len(opened))
    return opened


def check_streams(opened, requests, alone):
    for connection, (route, body) in zip(opened, requests, strict=True):
        reply, expected = Reply.read(connection), alone.post(route, body)
        assert (reply.status, streamed_text(route, reply.chunks)) == (200, text_of(route, expected))
        assert not any("error" in chunk for chunk in reply.chunks)
        if route == CHAT:
            scored = (chunk["choices"][0].get("logprobs") for chunk in reply.chunks)
            tokens = [token for some in scored if some for token in some["content"]]
            assert tokens == expected["choices"][0]["logprobs"]["content"]


def test_a_private_ray_stays_on_loopback_and_ends_with_the_server(folder, alone):
    with Server(folder, "--replicas", "1", "--threads", "1", *ENGINE) as server:
        [(route, body)] = seeded(1, 20)
        assert server.post(route, body)["choices"] == alone.post(route, body)["choices"]
        assert (open_to_others(), tries_to_leave()) == ([], 0)
        started = psutil.Process(server.process.pid).children(recursive=True)
        assert living(started, "raylet") and not living(started, "dashboard.py")
        assert living(started, "gcs_server")[0].environ()["RAY_AUTH_MODE"] == "token"

        endless = server.open(CHAT, body_for(CHAT, "hi", 8000, ignore_eos=True, n=64))
        eventually(lambda: server.metrics()["sequences_running"])
        server.process.send_signal(signal.SIGINT)
        assert Reply.read(endless).status == 503
        assert server.process.wait(TIMEOUT) == 130
        eventually(lambda: not living(started))


def test_the_example_config_serves_the_same_answers(cluster, built, alone):
    for route, body in seeded(4, 20):
        assert text_of(route, built.post(route, body)) == text_of(route, alone.post(route, body))
    refused = built.send(MESSAGES, body_for(MESSAGES, "hi"), headers={})
    assert (refused.status, refused.json["error"]["type"]) == (401, "authentication_error")
    [replica] = engines(cluster.nodes[0], "longstride:")
    assert cluster.threads(replica) == 2


def test_the_official_clients_and_top_see_one_server(served, alone, folder):
    request = {"model": "any", "messages": user("hi"), "max_tokens": 9, "extra_body": {"seed": 3}}
    chat = served.openai.with_options(api_key="sesame").chat.completions.create(**request)
    message = served.anthropic.with_options(api_key="sesame").messages.create(**request)
    expected = alone.openai.chat.completions.create(**request).choices[0].message.content
    assert (chat.model, chat.choices[0].message.content, message.content[0].text) == (
        str(folder),
        expected,
        expected,
    )
    assert served.post("/tokenize", {"prompt": "é"}) == alone.post("/tokenize", {"prompt": "é"})
    assert served.send(CHAT, body_for(CHAT, "hi"), headers={}).status == 401
    assert (
        served.send(CHAT, body_for(CHAT, "hi" * 5000)).json
        == alone.send(CHAT, body_for(CHAT, "hi" * 5000)).json
    )
    assert served.metrics()["generated_tokens_total"] == 2 * chat.usage.completion_tokens
    watch(Source(served.url, "sesame"), lambda app, _: until(app, r"Replicas: 2\. Failovers: 0\."))


def test_second_turns_find_their_prefix(served):
    chats = [[{"role": "system", "content": "Be brief. " * 30}, *user(f"{n} " * 40)] for n in range(6)]
    lengths = [
        served.post(CHAT, {"messages": chat, "max_tokens": 1})["usage"]["prompt_tokens"] for chat in chats
    ]
    for number in (5, 3, 0, 2, 4, 1):
        messages = [*chats[number], {"role": "assistant", "content": "Yes."}, *user("Why?")]
        usage = served.post(CHAT, {"messages": messages, "max_tokens": 1})["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] >= lengths[number]


def test_the_batch_is_not_capped_the_queue_is_and_hanging_up_frees_both(served, cluster):
    with ExitStack() as stack:
        opened = hold_streams(served, cluster, seeded(16), stack)
        assert served.send(CHAT, body_for(CHAT, "hi")).status == 429
        for connection in opened:
            connection.close()
        served.wait_idle()
    assert [cluster.threads(replica) for node in cluster.nodes for replica in engines(node)] == [1, 1]


def test_killing_a_replica_changes_no_stream_and_it_comes_back(served, cluster, alone):
    [victim], requests = engines(cluster.nodes[0]), seeded(8)
    with ExitStack() as stack:
        opened = hold_streams(served, cluster, requests, stack)
        before = served.metrics()
        victim.kill()
        after = served.wait_until(failovers_total=4, sequences_running=8)
        assert after["generated_tokens_total"] >= before["generated_tokens_total"]
        cluster.open_gate()
        check_streams(opened, requests, alone)
    eventually(lambda: engines(cluster.nodes[0]))
    served.wait_until(replicas=2)


def test_killing_a_worker_node_changes_no_stream_and_its_replica_comes_back(served, cluster, alone):
    requests = seeded(16)[8:]
    with ExitStack() as stack:
        opened = hold_streams(served, cluster, requests, stack)
        kill(cluster.nodes.pop())
        served.wait_until(failovers_total=8, sequences_running=8, replicas=1)
        cluster.open_gate()
        check_streams(opened, requests, alone)
    assert served.send("/health").status == 200
    node = cluster.add_node(cpus=2)  # with room for the other application to grow, later
    served.wait_until(replicas=2)
    assert len(engines(node)) == 1


def test_sigterm_drains_and_removes_only_its_own_application(served, built, cluster, alone):
    requests = seeded(2)
    with ExitStack() as stack:
        opened = hold_streams(served, cluster, requests, stack)
        served.process.terminate()
        served.wait_for("Stopping")
        cluster.open_gate()
        check_streams(opened, requests, alone)
    assert served.process.wait(TIMEOUT) == 0
    eventually(lambda: not any(map(engines, cluster.nodes)))
    assert built.post(CHAT, body_for(CHAT, "hi"))["choices"]


@pytest.mark.parametrize(
    ("flags", "code", "cause"),
    [(["--replicas", "1"], 1, "There is no folder /no/model"), (["--replicas", "9"], 2, "Too few CPUs")],
    ids=["model", "cpus"],
)
def test_what_cannot_start_is_one_line(cluster, flags, code, cause):
    command = [*COMMAND, "serve", "/no/model", "--port", "0", "--ray-address", ADDRESS, *flags]
    result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT, env=os.environ | TOKEN)
    assert (result.returncode, cause in result.stderr.splitlines()[-1]) == (code, True), result.stderr
    assert "Traceback" not in result.stderr


def test_the_example_config_scales_up_under_load(built, cluster):
    with ExitStack() as stack:
        opened = hold_streams(built, cluster, seeded(12), stack)
        built.wait_until(replicas=2, sequences_running=12)
        for connection in opened:
            connection.close()
        built.wait_idle()


def test_a_cluster_started_as_the_docs_say_stays_private(built):
    assert (open_to_others(), tries_to_leave()) == ([], 0)
