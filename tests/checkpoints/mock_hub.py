"""A Hugging Face Hub on loopback."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import close_session, constants

from tests.checkpoints.model_files import as_json

MODEL = "owner/tiny"
COMMIT = "c0ffee00" * 5

_API = re.compile(r"/api/models/(?P<model>[^/]+/[^/]+)(?:/(?P<route>revision|tree)/(?P<revision>[^/]+))?")
_FILE = re.compile(r"/(?P<model>[^/]+/[^/]+)/(?P<route>resolve)/(?P<revision>[^/]+)/(?P<file>.+)")


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commit = COMMIT  # of the main branch
        self.files = {}  # of MODEL
        self.others = {}  # another model -> its files
        self.tags = {}  # a branch or tag of MODEL -> its commit and files
        self.has_trees = True  # a mirror may lack this route
        self.refusals = {}  # file name, or another model -> (status, error code)
        self.busy = lambda: None  # returns the headers of a 429 for this request, or None to serve it
        self.user_agents = []  # one per request
        self.downloads = []  # another model's files have its name in front

    def stop(self):
        self.shutdown()
        self.server_close()


@contextmanager
def mock_hub(cache, monkeypatch):
    """Serves a hub, and points the client at it and at an empty cache."""
    server = MockHub()
    threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
    # The client reads its environment once, at import, so its settings are replaced directly.
    settings = {
        "ENDPOINT": server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(cache),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": False,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    try:
        yield server
    finally:
        server.stop()


@contextmanager
def new_client():
    """A client keeps the proxy settings that it was made with."""
    close_session()
    yield
    close_session()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.user_agents.append(self.headers["User-Agent"])
        self.commit = hub.commit
        if (headers := hub.busy()) is not None:
            return self.answer(429, headers=headers)
        asked = _API.fullmatch(path) or _FILE.fullmatch(path)
        files = asked and (hub.others | {MODEL: hub.files}).get(asked["model"])
        if files is None:
            return self.answer(404, error_code="RepoNotFound")
        revisions = {"main": (hub.commit, files), **hub.tags}
        revisions |= {each[0]: each for each in [(COMMIT, files), *revisions.values()]}
        if (revision := unquote(asked["revision"] or "main")) not in revisions:
            return self.answer(404, error_code="RevisionNotFound")
        self.commit, files = revisions[revision]
        if asked["route"] == "resolve":
            return self.send_file(asked["model"], asked["file"], files)
        if asked["route"] != "tree":
            listing = [{"rfilename": name, "size": len(content)} for name, content in files.items()]
            return self.answer(200, as_json(id=asked["model"], sha=self.commit, siblings=listing))
        if not hub.has_trees:
            return self.answer(404, error_code="RepoNotFound")
        tree = [{"type": "file", "path": name, "size": len(data), "oid": "0"} for name, data in files.items()]
        return self.answer(200, json.dumps(tree).encode())

    def send_file(self, model, file, files):
        hub = self.server
        if refusal := hub.refusals.get(file if model == MODEL else model):
            self.answer(refusal[0], error_code=refusal[1])
        elif file in files:
            if self.command == "GET" and "Range" not in self.headers:  # which a server may ignore
                hub.downloads.append(file if model == MODEL else f"{model}/{file}")
            self.answer(200, files[file])
        else:
            self.answer(404, error_code="EntryNotFound")

    do_HEAD = do_GET

    def answer(self, status, body=b"", error_code=None, headers=()):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
        self.send_header("X-Repo-Commit", self.commit)
        for name, value in dict(headers).items():
            self.send_header(name, value)
        if error_code:
            self.send_header("X-Error-Code", error_code)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass
