"""A Hugging Face Hub with one model, on loopback."""

import hashlib
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from tests.checkpoints.model_files import as_json

MODEL = "owner/tiny"
COMMIT = "c0ffee00" * 5


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commit = COMMIT
        self.files = {}
        self.has_trees = True  # a mirror may lack this route
        self.refusals = {}  # file name -> (status, error code)
        self.user_agents = []  # one per request
        self.downloads = []


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.user_agents.append(self.headers["User-Agent"])
        self.commit = next((commit for commit in (COMMIT, hub.commit) if commit in path), hub.commit)
        file = path.removeprefix(f"/{MODEL}/resolve/{self.commit}/")
        if path in (f"/api/models/{MODEL}", f"/api/models/{MODEL}/revision/{self.commit}"):
            listing = [{"rfilename": name, "size": len(content)} for name, content in hub.files.items()]
            self.answer(200, as_json(id=MODEL, sha=self.commit, siblings=listing))
        elif path == f"/api/models/{MODEL}/tree/{self.commit}" and hub.has_trees:
            tree = [
                {"type": "file", "path": name, "size": len(content), "oid": "0"}
                for name, content in hub.files.items()
            ]
            self.answer(200, json.dumps(tree).encode())
        elif file in hub.refusals:
            status, code = hub.refusals[file]
            self.answer(status, error_code=code)
        elif file in hub.files:
            if self.command == "GET" and "Range" not in self.headers:  # which a server may ignore
                hub.downloads.append(file)
            self.answer(200, hub.files[file])
        else:
            self.answer(404, error_code="RepoNotFound")

    do_HEAD = do_GET

    def answer(self, status, body=b"", error_code=None):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
        self.send_header("X-Repo-Commit", self.commit)
        if error_code:
            self.send_header("X-Error-Code", error_code)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass
