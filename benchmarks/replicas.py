"""Two one-thread replicas against one, what Ray adds, second turns' cache hits, and the pause of a failover.

Fresh servers take turns, so that an idle Ray slows no other. Speculation is off, since the planner's choices
would add noise. It needs Linux, and puts itself in a network namespace with only loopback. Run nothing else.
"""

import argparse
import http.client
import json
import os
import random
import re
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import psutil

from longstride.checkpoints import open_checkpoint
from longstride.defaults import DEFAULT_MODEL

PORT = 8000
TWO_REPLICAS = "2 replicas"
CONTENDERS = {
    "no Ray, 1 thread": ["--threads", "1"],
    "1 replica": ["--threads", "1", "--replicas", "1"],
    TWO_REPLICAS: ["--threads", "1", "--replicas", "2"],
    "no Ray, 2 threads": ["--threads", "2"],
}
SYSTEM = "You are a patient teacher. Answer in plain words, and give an example where one helps. " * 8


@dataclass
class Answer:
    text: str = ""
    times: list[float] = field(default_factory=list)  # of each chunk with text
    usage: dict[str, Any] = field(default_factory=dict)


@contextmanager
def send(path: str, body: object = None) -> Iterator[http.client.HTTPResponse]:
    with closing(http.client.HTTPConnection("127.0.0.1", PORT, timeout=600)) as connection:
        connection.request("POST" if body else "GET", path, json.dumps(body) if body else None)
        response = connection.getresponse()
        if response.status != 200:
            raise SystemExit(response.read().decode())
        yield response


def fetch(path: str, body: object = None) -> str:
    with send(path, body) as response:
        return response.read().decode()


def chat(messages: list[dict[str, str]], tokens: int, seed: int, answer: Answer | None = None) -> Answer:
    answer = answer or Answer()
    body = {"messages": messages, "max_tokens": tokens, "seed": seed, "temperature": 0.7, "ignore_eos": True}
    with send(
        "/v1/chat/completions", body | {"stream": True, "stream_options": {"include_usage": True}}
    ) as lines:
        for chunk in (json.loads(line[6:]) for line in lines if line.startswith(b"data: {")):
            answer.usage = chunk.get("usage") or answer.usage
            if chunk["choices"] and (text := chunk["choices"][0]["delta"].get("content")):
                answer.text += text
                answer.times.append(time.perf_counter())
    return answer


def story(number: int) -> list[dict[str, str]]:
    return [{"role": "user", "content": f"{number}. Write a long story about a lighthouse keeper."}]


@contextmanager
def serving(model: str, flags: list[str]) -> Iterator[psutil.Popen]:
    command = [sys.executable, "-m", "longstride", "serve", model, "--port", str(PORT), "--drafters", "none"]
    with psutil.Popen([*command, *flags], stderr=subprocess.PIPE, text=True) as server:
        try:
            if not any(line.startswith("Ready") for line in server.stderr):
                raise SystemExit(f"The server did not start with {' '.join(flags)}.")
            yield server
        finally:
            server.terminate()
            server.communicate()


def median_ms(call: Callable[[], object]) -> float:
    times = [time.perf_counter()]
    for _ in range(21):
        call()
        times.append(time.perf_counter())
    return 1e3 * statistics.median(end - start for start, end in pairwise(times))


def race(server: psutil.Popen, tokens: int, texts: set[tuple[int, str]]) -> dict[str, float]:
    with ThreadPoolExecutor(16) as clients:
        list(clients.map(lambda number: chat(story(number), 2, 0), (-1, -2)))  # warms up
        figures = {
            "/tokenize, ms": median_ms(lambda: fetch("/tokenize", {"prompt": "Hello"})),
            "one token after a cached prompt, ms": median_ms(lambda: chat(story(-1), 1, 0)),
        }
        for numbers in (range(1), range(10, 18), range(20, 36)):
            start = time.perf_counter()
            answers = list(clients.map(lambda number: chat(story(number), tokens, number), numbers))
            figures[f"{len(numbers)} at once, tokens/s"] = (
                len(numbers) * tokens / (time.perf_counter() - start)
            )
            texts.update(zip(numbers, (answer.text for answer in answers), strict=True))
    family = [server, *server.children(recursive=True)]
    figures["memory, MB"] = sum(process.memory_full_info().pss for process in family) / 2**20
    before = sum(sum(process.cpu_times()[:2]) for process in family)
    time.sleep(1)
    figures["idle, % of a core"] = 100 * (sum(sum(process.cpu_times()[:2]) for process in family) - before)
    return figures


def second_turns(conversations: int, at_once: int) -> dict[str, int]:
    """All have one system prompt. A hit is the whole first turn, not that prompt alone."""
    system = {"role": "system", "content": SYSTEM}
    chats = [[system, *story(1000 * at_once + number)] for number in range(conversations)]

    def is_hit(number: int) -> bool:
        more = [{"role": "assistant", "content": firsts[number].text}, {"role": "user", "content": "Go on."}]
        usage = chat(chats[number] + more, 8 + number % 9, number).usage
        return bool(usage["prompt_tokens_details"]["cached_tokens"] >= firsts[number].usage["prompt_tokens"])

    with ThreadPoolExecutor(at_once) as clients:
        firsts = list(clients.map(lambda n: chat(chats[n], 8 + n % 9, n), range(conversations)))
        hits = sum(clients.map(is_hit, random.Random(0).sample(range(conversations), conversations)))
    return {f"second turns that hit, of {conversations}, {at_once} at once": hits}


def failover(server: psutil.Popen, tokens: int) -> dict[str, float]:
    """Kills a replica when each of eight streams is a third done."""
    with ThreadPoolExecutor(8) as clients:
        before = sum(server.cpu_times()[:2])
        calm = list(clients.map(lambda number: chat(story(200 + number), tokens, number), range(8)))
        front_seconds = sum(server.cpu_times()[:2]) - before
        answers = [Answer() for _ in calm]
        streams = clients.map(
            lambda number: chat(story(200 + number), tokens, number, answers[number]), range(8)
        )
        while any(
            len(answer.text) < len(whole.text) // 3 for answer, whole in zip(answers, calm, strict=True)
        ):
            time.sleep(0.01)
        living = (one for one in server.children(recursive=True) if one.status() != psutil.STATUS_ZOMBIE)
        next(one for one in living if "ServeReplica" in " ".join(one.cmdline())).kill()
        killed = time.perf_counter()
        list(streams)
    while "longstride_replicas 2" not in (metrics := fetch("/metrics")):
        time.sleep(0.2)
    return {
        "the front's CPU for a streamed token, ms": 1e3 * front_seconds / (8 * tokens),
        "streams moved": float(re.findall(r"^longstride_failovers_total (.*)", metrics, re.MULTILINE)[0]),
        "texts unchanged, of 8": sum(
            one.text == other.text for one, other in zip(answers, calm, strict=True)
        ),
        "longest pause, s": max(end - start for answer in answers for start, end in pairwise(answer.times)),
        "replica back, s": time.perf_counter() - killed,
    }


def isolate(model: str) -> None:
    """Starts again without a network, once the model is on disk."""
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        open_checkpoint(model).close()
        unshare = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
        unshare += ["--map-root-user"] if os.geteuid() else []
        os.execvp("unshare", [*unshare, "sh", "-c", 'ip link set lo up && "$@"; exit', "sh", *sys.orig_argv])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    parser.add_argument("--tokens", type=int, default=48, help="in each answer")
    parser.add_argument("--rounds", type=int, default=3, help="of the race; 0 leaves it out")
    parser.add_argument("--conversations", type=int, default=40)
    args = parser.parse_args()
    isolate(args.model)

    rounds: dict[str, list[dict[str, float]]] = {name: [] for name in CONTENDERS}
    texts: set[tuple[int, str]] = set()
    report: dict[str, Any] = {}
    with serving(args.model, CONTENDERS[TWO_REPLICAS]) as server:
        for at_once in (8, 16):
            report |= second_turns(args.conversations, at_once)
        report |= failover(server, 2 * args.tokens)
    for turn in range(args.rounds):
        for name in list(CONTENDERS)[:: -1 if turn % 2 else 1]:
            start = time.perf_counter()
            with serving(args.model, CONTENDERS[name]) as server:
                rounds[name].append(
                    {"start, s": time.perf_counter() - start} | race(server, args.tokens, texts)
                )
                print(name, rounds[name][-1], file=sys.stderr)
    if args.rounds:
        for name, each in rounds.items():
            report[name] = {key: round(statistics.median(one[key] for one in each), 1) for key in each[0]}
        report["every server gave the same texts"] = len(texts) == len({number for number, _ in texts})
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
