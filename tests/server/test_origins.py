"""Web pages cannot use a server that has not named them."""

import asyncio

import pytest

from longstride import OptionError
from longstride.cluster.arguments import read_arguments
from longstride.server.app import make_app
from longstride.server.service import Service
from tests.server.harness import CHAT, MESSAGES, ROUTES, Server, body_for, patched

# The socket is on loopback, and only claims to be on every interface.
SEEMS_OPEN = """
import socket
name = socket.socket.getsockname
socket.socket.getsockname = lambda s: ("0.0.0.0", name(s)[1]) if s.family == socket.AF_INET else name(s)
from longstride.server import process
address = process._address
process._address = lambda host, port: address("127.0.0.1", port)
"""


@pytest.fixture(scope="module")
def proxied(model_folder):
    flags = ("--allowed-host", "LLM.test", "--allowed-host", "box:8000", "--cors-origin", "http://app.test")
    with Server(model_folder, "--threads", "1", *flags) as server:
        yield server


def status(server, **headers):
    return server.send("/v1/models", headers=headers).status


@pytest.mark.parametrize(
    ("header", "value", "flag"),
    [("Origin", "https://page.test", "--cors-origin"), ("Host", "page.test:8000", "--allowed-host")],
)
def test_every_route_refuses_before_any_work(server, header, value, flag):
    before = server.metrics()["prompt_tokens_total"]
    requests = [(route, body_for(route, "hi")) for route in ROUTES]
    for path, body in [*requests, ("/tokenize", b"{"), ("/health", None), ("/metrics", None), ("/no", None)]:
        reply = server.send(path, body, headers={header: value, "Content-Type": "text/plain"})
        error = reply.json["error"]
        assert (reply.status, flag in error["message"], value in error["message"]) == (403, True, True)
        assert error["type"] == ("permission_error" if path == MESSAGES else "invalid_request_error")
    assert server.metrics()["prompt_tokens_total"] == before


def test_only_its_own_origin_is_taken(server):
    port = server.port
    for origin in (f"http://127.0.0.1:{port}", f"http://localhost:{port}"):
        assert status(server, Origin=origin) == 200
    foreign = ["null", "", "http://127.0.0.1", f"http://localhost:{port + 1}", f"http://page.test:{port}"]
    foreign += [f"http://127.0.0.1:{port}.page.test", f"app://127.0.0.1:{port}", "http://[", "http://é"]
    assert {status(server, Origin=origin) for origin in foreign} == {403}
    assert status(server, Origin="http://page.test", Host="page.test") == 403  # DNS rebinding


def test_only_local_hosts_are_taken(server):
    local = [
        "localhost",
        "LOCALHOST.:1",
        "127.0.0.1:9",
        "127.8.9.1",
        "[::1]",
        "[::1]:80",
        "a.localhost",
        "0.0.0.0",
    ]
    foreign = [
        "localhost.page.test",
        "127.0.0.1.page.test",
        "page.test@localhost",
        "notlocalhost",
        "[::1",
        "*",
    ]
    assert {status(server, Host=host) for host in local} == {200}
    assert {status(server, Host=host) for host in foreign} == {403}


def test_the_flags_name_others(proxied):
    assert [status(proxied, Host=host) for host in ("llm.test:443", "box", "a.llm.test")] == [200, 200, 403]
    assert status(proxied, Host="box:8000", Origin="http://box:8000") == 200
    assert status(proxied, Origin="https://llm.test") == 200  # from a proxy that rewrites Host
    assert status(proxied, Origin="https://llm.test:3000") == 403
    reply = proxied.send(CHAT, body_for(CHAT, "hi"), headers={"Origin": "http://app.test"})
    assert (reply.status, reply.headers["access-control-allow-origin"]) == (200, "http://app.test")


@pytest.mark.parametrize(
    ("arguments", "arrived_at", "header", "refused"),
    [
        ({}, "127.0.0.1", b"host", True),
        ({}, "10.0.0.1", b"host", False),
        ({}, "10.0.0.1", b"origin", True),
        ({"allowed_host": "llm.test"}, "127.0.0.1", b"host", False),
        ({"allowed_host": ["*"]}, "127.0.0.1", b"host", False),
        ({"allowed_host": ["*"]}, "127.0.0.1", b"origin", True),
        ({"cors_origin": "*"}, "127.0.0.1", b"origin", False),
        ({"api_key": "sesame"}, "127.0.0.1", b"host", False),
        ({"api_key": "sesame"}, "127.0.0.1", b"origin", True),
    ],
)
def test_behind_rays_proxy_the_connection_decides(arguments, arrived_at, header, refused):
    sent = []

    async def send(message):
        sent.append(message)

    model, _, settings = read_arguments(arguments)
    headers = [(header, b"llm.test" if header == b"host" else b"http://llm.test")]
    scope = {
        "type": "http",
        "method": "GET",
        "path": "/health",
        "server": (arrived_at, 80),
        "headers": headers,
    }
    asyncio.run(make_app(Service([model], settings))(scope, None, send))
    assert sent[0]["status"] == (403 if refused else 503)  # it has no model


@pytest.mark.parametrize("host", ["", "https://llm.test", "llm.test/v1", "*.llm.test"])
def test_an_allowed_host_is_a_name(host):
    with pytest.raises(OptionError, match="--allowed-host must be a name"):
        read_arguments({"allowed_host": host})


def test_an_open_server_with_no_key_says_so(server, model_folder):
    assert "open to the network" not in server.log
    for flags in ((), ("--api-key", "sesame")):
        with Server(model_folder, "--threads", "1", *flags, command=patched(SEEMS_OPEN)) as opened:
            assert ("open to the network with no key" in opened.log) == (not flags)
