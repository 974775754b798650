"""Tries the server's limits under a cap on memory, and prints its peak memory and /health's worst latency.

    python -m benchmarks.server_limits [CASE ...]

Each case has its own server on loopback, with a tiny model, so the memory is the requests'. Linux only.
"""

import json
import re
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.server.harness import CHAT, COMPLETIONS, Server, body_for, patched, user
from tests.support.models import random_model

CAP = "import resource; resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))"
LOOP = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
SCORE = {"echo": True, "logprobs": 20, "max_tokens": 1}
LARGEST = {"prompt": "a" * 750, "n": 128, **SCORE}


def outcome(connection):
    """Reads the reply without keeping it, and returns its status."""
    connection.sock.settimeout(600)
    with connection.getresponse() as response:
        while response.read(1 << 20):
            pass
    connection.close()
    return response.status


def sending(route, body, copies=1):
    def run(server):
        with ThreadPoolExecutor(copies) as pool:
            return list(pool.map(lambda _: outcome(server.open(route, body)), range(copies)))

    return run


def stalled_uploads(server):
    body = json.dumps(body_for(CHAT, "hi")).encode().ljust(4_000_000)
    stalled = [server.open(CHAT, body[:-1], headers={"Content-Length": str(len(body))}) for _ in range(300)]
    honest = [server.send(COMPLETIONS, b'{"prompt": "hi"}'.ljust(size)).status for size in (0, len(body))]
    return honest + [outcome(connection) for connection in stalled]


CASES = {
    "idle": lambda server: time.sleep(2) or [],
    "echo-4KB": sending(COMPLETIONS, {"prompt": "a" * 4000, "n": 128, **SCORE}),
    "copies": sending(COMPLETIONS, {"prompt": "a" * 200_000, "n": 128}),
    "lm-eval": sending(COMPLETIONS, {"prompt": [[65] * 2048] * 64, **SCORE, "logprobs": 10}),
    "largest-twice": sending(COMPLETIONS, LARGEST, 2),
    "largest-streamed": sending(COMPLETIONS, LARGEST | {"stream": True}),
    "largest-chat": sending(
        CHAT, body_for(CHAT, "hi", 750, n=128, ignore_eos=True, logprobs=True, top_logprobs=20)
    ),
    "uploads": stalled_uploads,
    "loop": sending(CHAT, {"messages": user("hi")}),
    "loop-4MB": sending(CHAT, {"messages": user("a" * 4_000_000)}),
}


def measure(name, folder):
    template = {"template": LOOP} if name.startswith("loop") else {}
    model = random_model(folder, max_position_embeddings=1 << 18, **template)
    with Server(model, "--threads", "1", "--cache-memory", "300MB", command=patched(CAP)) as server:
        latencies, done = [0.0], threading.Event()

        def watch():
            while not done.wait(0.05):
                start = time.perf_counter()
                server.send("/health")
                latencies.append(time.perf_counter() - start)

        watcher, start = threading.Thread(target=watch), time.perf_counter()
        watcher.start()
        try:
            statuses = Counter(CASES[name](server))
            seconds = time.perf_counter() - start
        finally:
            done.set()
            watcher.join()
        peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1]
    health = f"/health at worst {max(latencies) * 1000:.0f} ms"
    print(f"{name}: {dict(statuses)} in {seconds:.2f} s, peak {int(peak) >> 10} MiB, {health}", flush=True)


if __name__ == "__main__":
    for case in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as place:
            measure(case, Path(place))
