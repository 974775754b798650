"""One server with three models and room for two: wrong answers, memory, and what a load costs a stream.

python -m benchmarks.several_models MEMORY FIRST SECOND THIRD [--lora NAME=PATH] [--seconds 60]

MEMORY is a `--memory` that holds any two of the models and not all three. FIRST and SECOND write text, and
THIRD may be an embedder. The adapter is FIRST's. Right answers come from a server that has each model alone.
"""

import argparse
import random
import statistics
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, pairwise

import psutil

from tests.server.harness import CHAT, Server, eventually, user

CLIENTS, ROUNDS = 4, 4
QUESTIONS = ["Why is the sky blue?", "Write a haiku about rain.", "List three primes.", "What is a compiler?"]
FLAGS = ("--context", "2048", "--draft", "none")


def ask(server, card, question):
    if "embedding" in card.capabilities:
        return server.post("/v1/embeddings", {"model": card.id, "input": question})["data"]
    body = {"model": card.id, "messages": user(question), "seed": 1, "max_tokens": 16, "logprobs": True}
    return server.post(CHAT, body)["choices"]


def megabytes(server):
    return psutil.Process(server.process.pid).memory_info().rss >> 20


def soak(server, cards, right, seconds):
    def client(seed):
        rng, end, results = random.Random(seed), time.monotonic() + seconds / ROUNDS, []
        while time.monotonic() < end:
            card, question = rng.choice(cards), rng.choice(QUESTIONS)
            results.append(ask(server, card, question) == right[card.id, question])
        return results

    models = [card for card in cards if card.id == card.root]
    print("round  requests  wrong  loads so far  MB with the first two loaded")
    with ThreadPoolExecutor(CLIENTS) as pool:
        for turn in range(ROUNDS):
            results = list(chain(*pool.map(client, range(turn * CLIENTS, (turn + 1) * CLIENTS))))
            for card in (*models, *models[:2]):
                ask(server, card, QUESTIONS[0])
            wrong = results.count(False)
            loads = sum(server.metrics()[f"model_loads_total:{card.id}"] for card in models)
            print(f"{turn + 1:>5}{len(results):>10}{wrong:>7}{loads:>14.0f}{megabytes(server):>8}")


def beside(server, model, work):
    """Streams from `model` while `work` runs. Returns its seconds, and the stream's gaps in milliseconds."""
    times, done = [], threading.Event()

    def stream():
        options = {"max_tokens": 1500, "stream": True, "extra_body": {"ignore_eos": True, "speculate": False}}
        with server.openai.completions.create(model=model, prompt="Once", seed=1, **options) as chunks:
            for _ in chunks:
                times.append(time.monotonic())
                if done.is_set():
                    return

    with ThreadPoolExecutor(1) as thread:
        reader = thread.submit(stream)
        eventually(lambda: times)
        start = time.monotonic()
        work()
        seconds = time.monotonic() - start
        done.set()
        reader.result()
    return seconds, [1000 * (b - a) for a, b in pairwise(times) if b > start]


def stalls(names):
    with Server(*names, *FLAGS, "--keep-alive", "3s") as server:
        at_start, first, second = megabytes(server), names[0], {"model": names[1]}
        works = {
            "nothing": lambda: time.sleep(1),
            "a load": lambda: server.post("/tokenize", second | {"prompt": ""}),
            "a prefill": lambda: server.post(
                "/v1/completions", second | {"prompt": [9] * 1024, "max_tokens": 1}
            ),
        }
        for name, work in works.items():
            seconds, gaps = beside(server, first, work)
            median, longest = statistics.median(gaps), max(gaps)
            print(f"Beside {name} ({seconds:.1f} s): gaps of {median:.0f} ms, and at most {longest:.0f}.")
        loaded = megabytes(server)
        eventually(lambda: not any(server.metrics()[f"model_memory_bytes:{name}"] for name in names))
        print(
            f"Memory: {at_start} MB at the start, {loaded} loaded, {megabytes(server)} after the keep-alive."
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("memory")
    parser.add_argument("names", nargs=3)
    parser.add_argument("--lora")
    parser.add_argument("--seconds", type=float, default=60)
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "deprecated$")  # the client's word on /v1/completions
    names, lora, right = arguments.names, [f"--lora={arguments.lora}"] if arguments.lora else [], {}
    for name, flags in zip(names, (lora, [], []), strict=True):
        with Server(name, *FLAGS[2:], *flags, "--drafters", "none") as server:
            for card in server.openai.models.list():
                right |= {(card.id, question): ask(server, card, question) for question in QUESTIONS}
    with Server(*names, *FLAGS, *lora, "--memory", arguments.memory) as server:
        soak(server, list(server.openai.models.list()), right, arguments.seconds)
    stalls(names[:2])


if __name__ == "__main__":
    main()
