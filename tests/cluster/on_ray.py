"""Scenarios on real Ray clusters. `test_on_ray.py` runs them in this order, in namespaces of their own."""

import signal
from contextlib import ExitStack

import psutil
import pytest

from longstride.cli.dashboard.source import Source
from tests.cli.test_top import until, watch
from tests.cluster.ray_nodes import ADDRESS, TOKEN, engines, kill, living, open_to_others, tries_to_leave
from tests.cluster.streams import ENGINE, Keyed, check_streams, hold_streams, seeded
from tests.server.harness import CHAT, TIMEOUT, Reply, Server, body_for, eventually, user

pytest_plugins = ["tests.cluster.ray_fixtures"]


@pytest.fixture(scope="module")
def served(cluster, folder):
    """A replica on each of two nodes."""
    cluster.add_node(cpus=1)
    cluster.add_node(cpus=1)
    flags = ("--replicas", "2", "--ray-address", ADDRESS, "--api-key", "sesame", "--max-queue", "16")
    with Keyed(folder, *flags, *ENGINE, env=TOKEN) as server:
        assert [len(engines(node)) for node in cluster.nodes] == [1, 1]
        yield server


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
    node = cluster.add_node(cpus=1)
    served.wait_until(replicas=2)
    assert len(engines(node)) == 1


def test_sigterm_drains_and_removes_its_replicas(served, cluster, alone):
    requests = seeded(2)
    with ExitStack() as stack:
        opened = hold_streams(served, cluster, requests, stack)
        served.process.terminate()
        served.wait_for("Stopping")
        cluster.open_gate()
        check_streams(opened, requests, alone)
    assert served.process.wait(TIMEOUT) == 0
    eventually(lambda: not any(map(engines, cluster.nodes)))


def test_a_cluster_started_as_the_docs_say_stays_private(cluster):
    assert (open_to_others(), tries_to_leave()) == ([], 0)
