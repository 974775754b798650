"""The machine's own Chromium, kept off the network, and a loopback proxy to put in front of a server."""

import http.client
import os
import shutil
import threading
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import sync_playwright

_QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--disable-gpu",
    "--no-first-run",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextmanager
def chromium():
    names = os.environ.get("LONGSTRIDE_CHROMIUM", ""), "chromium", "chromium-browser", "google-chrome"
    if (path := next(filter(None, map(shutil.which, names)), None)) is None:
        missing = pytest.fail if os.environ.get("CI") else pytest.skip
        missing("The page's tests need Chromium: install it, or name it in LONGSTRIDE_CHROMIUM.")
    with (
        sync_playwright() as tool,
        closing(tool.chromium.launch(executable_path=path, args=_QUIET)) as browser,
    ):
        yield browser


class Proxy(ThreadingHTTPServer):
    """Serves a server's routes below /llm. It notes every connection and path, and can be made to fail."""

    def __init__(self, target_port):
        super().__init__(("127.0.0.1", 0), _Forwarder)
        self.target_port, self.url = target_port, f"http://127.0.0.1:{self.server_port}"
        self.connections, self.paths, self.is_down = 0, [], False
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def verify_request(self, *_):
        self.connections += 1
        return True

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Forwarder(BaseHTTPRequestHandler):
    def do_GET(self):
        proxy = self.server
        proxy.paths.append(self.path)
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        if proxy.is_down or not self.path.startswith("/llm"):
            return
        with (
            closing(http.client.HTTPConnection("127.0.0.1", proxy.target_port)) as upstream,
            suppress(OSError),
        ):
            upstream.request(self.command, self.path.removeprefix("/llm") or "/", body, dict(self.headers))
            reply = upstream.getresponse()
            self.send_response_only(reply.status)
            for name, value in reply.getheaders():
                if name != "transfer-encoding":
                    self.send_header(name, value)
            self.end_headers()
            while not proxy.is_down and (data := reply.read1()):
                self.wfile.write(data)

    do_POST = do_GET
