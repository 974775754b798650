"""A real server process on loopback, and ways to talk to it below the official clients."""

import http.client
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import anthropic
import ollama
import openai
from prometheus_client.parser import text_string_to_metric_families

TIMEOUT = 60
CHAT, COMPLETIONS, RESPONSES, MESSAGES = ROUTES = (
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/responses",
    "/v1/messages",
)
COMMAND = (sys.executable, "-m", "longstride")
# The engine logs each step, and takes it only when a byte arrives on its input.
STEPPED = """
import os
from longstride.engine.step import Engine
step = Engine.step
Engine.step = lambda self: (os.write(2, b"<step>"), os.read(0, 1), step(self))[2]
"""
# Steps seem so slow that no drafter rests, and their costs never move, so timing picks no guess.
FIXED_COSTS = """
from longstride.speculation.costs import StepCosts
StepCosts.measure = lambda program: StepCosts({1: 1e6, 16: 2e6})
StepCosts.record = lambda *arguments: None
"""


def patched(*patches):
    """The command, run after these statements."""
    return sys.executable, "-c", "\n".join([*patches, "from longstride.cli import main; main()"])


def user(content):
    return [{"role": "user", "content": content}]


def body_for(route, text, /, max_tokens=8, **fields):
    """The same request in each protocol."""
    if route == RESPONSES:
        return {"input": text, "max_output_tokens": max_tokens, **fields}
    prompt = {"prompt": text} if route == COMPLETIONS else {"messages": user(text)}
    return {**prompt, "max_tokens": max_tokens, **fields}


def text_of(route, reply):
    if route == RESPONSES:
        return reply["output"][0]["content"][0]["text"]
    if route == MESSAGES:
        return reply["content"][0]["text"]
    return reply["choices"][0]["message"]["content"] if route == CHAT else reply["choices"][0]["text"]


def streamed_text(route, chunks):
    if route == RESPONSES:
        return "".join(c["delta"] for c in chunks if c["type"] == "response.output_text.delta")
    if route == MESSAGES:
        return "".join(c["delta"]["text"] for c in chunks if c["type"] == "content_block_delta")
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    return "".join(c["delta"].get("content", "") if route == CHAT else c["text"] for c in choices)


def eventually(condition):
    deadline = time.monotonic() + TIMEOUT
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return result


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    text: str

    @classmethod
    def read(cls, connection):
        try:
            response = connection.getresponse()
            return cls(response.status, response.headers, response.read().decode())
        finally:
            connection.close()

    @property
    def json(self):
        return json.loads(self.text)

    @property
    def chunks(self):
        return [json.loads(line[6:]) for line in self.text.splitlines() if line.startswith("data: {")]


class Server:
    def __init__(self, model, *flags, command=COMMAND, env=None, wait=True):
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        inherited = {name: value for name, value in os.environ.items() if name != "LONGSTRIDE_API_KEY"}
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*command, "serve", str(model), "--port", "0", *flags],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=inherited | (env or {}),
            )
        try:
            self.port = int(self.wait_for(r"Listening on http://127\.0\.0\.1:(\d+)")[1])
            if wait:
                self.wait_for("Ready")
        except BaseException:
            self.close()
            raise
        self.url = f"http://127.0.0.1:{self.port}"

    def __enter__(self):
        return self

    def __exit__(self, failed, *_):
        log = self.log
        self.close()
        assert failed or "Traceback" not in log, log

    def close(self):
        self.process.kill()
        self.process.communicate()
        self._folder.cleanup()

    @property
    def log(self):
        return self._log.read_text()

    @property
    def remarks(self):
        """The log without its lines for requests."""
        return re.sub(r"\S{24} [A-Z]+ method=.*\n", "", self.log)

    def allow(self, steps):
        """For a server that is STEPPED."""
        self.process.stdin.write(b"." * steps)
        self.process.stdin.flush()

    def wait_for(self, pattern):
        eventually(lambda: self.process.poll() is not None or re.search(pattern, self.log))
        found = re.search(pattern, self.log)
        assert found, self.log
        return found

    @cached_property
    def openai(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="unused", max_retries=0, timeout=TIMEOUT)

    @cached_property
    def anthropic(self):
        return anthropic.Anthropic(base_url=self.url, api_key="unused", max_retries=0, timeout=TIMEOUT)

    @cached_property
    def ollama(self):
        return ollama.Client(self.url, timeout=TIMEOUT, trust_env=False)

    def open(self, path, body=None, *, method=None, headers=None, receive_buffer=None):
        """Sends a request, and returns its connection with nothing read."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        connection.sock = socket.socket()
        connection.sock.settimeout(TIMEOUT)
        if receive_buffer:
            connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
        connection.sock.connect(("127.0.0.1", self.port))
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
        return connection

    def send(self, path, body=None, **options):
        return Reply.read(self.open(path, body, **options))

    def post(self, path, body):
        reply = self.send(path, body)
        assert reply.status == 200, reply.text
        return reply.json

    def stream(self, path, body):
        reply = self.send(path, body | {"stream": True})
        assert reply.status == 200, reply.text
        return reply.chunks

    def metrics(self):
        """Samples by name, without the prefix, and with any label values after colons."""
        return {
            ":".join([sample.name.removeprefix("longstride_"), *sample.labels.values()]): sample.value
            for family in text_string_to_metric_families(self.send("/metrics").text)
            for sample in family.samples
        }

    def wait_until(self, **wanted):
        """Returns the metrics once they have these values."""

        def check():
            metrics = self.metrics()
            return all(metrics[name] == value for name, value in wanted.items()) and metrics

        return eventually(check)

    def wait_idle(self):
        idle = {"queue_length": 0, "sequences_running": 0, "sequences_waiting": 0, "cache_pages:used": 0}
        return self.wait_until(**idle)
