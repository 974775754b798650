"""2,000 mixed requests, a fifth of them cancelled, through a cache too small for them."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import psutil

from longstride import LLM, SamplingParams
from tests.server.harness import COMPLETIONS, ROUTES, Server, body_for, patched, streamed_text, text_of, user

REQUESTS, ROUNDS, CLIENTS = 2000, 4, 16
# What the drafters remember is bounded, but at its real size would still be filling at the end.
SHORT_MEMORY = """
from longstride.speculation.drafters import history, recycle
history.History.__init__.__defaults__ = (4096,)
recycle._MAX_ENTRIES = 256
"""


def make_case(index):
    rng = random.Random(index)
    # Prompts repeat: this tokenizer takes each for one word, and its cache of 10,000 words would grow.
    opening = rng.choice(["", "A shared opening, longer than a page. " * 2])
    text = opening + "abc " * rng.randrange(8) + str(rng.randrange(8))
    params = {"seed": index, "temperature": rng.choice([0, 0.8]), "max_tokens": rng.randrange(1, 80)}
    extras = {"stream": rng.random() < 0.5, "speculate": rng.random() < 0.8}
    extras["cache_salt"] = rng.choice([None, "a", f"only {index}"])
    return rng.choice(ROUTES), text, params, extras


def test_soak(model_folder):
    cases = [make_case(index) for index in range(REQUESTS)]
    with LLM(model_folder, threads=1, drafters="none") as llm:
        wanted = {}
        for is_raw, call in ((True, llm.complete), (False, llm.chat)):
            chosen = [i for i, case in enumerate(cases) if i % 5 and (case[0] == COMPLETIONS) == is_raw]
            prompts = [cases[i][1] if is_raw else user(cases[i][1]) for i in chosen]
            results = call(prompts, [SamplingParams(**cases[i][2]) for i in chosen])
            wanted |= {i: result.text for i, result in zip(chosen, results, strict=True)}

    def ask(index):
        route, text, params, extras = cases[index]
        body = body_for(route, text, **params, **extras)
        if index not in wanted:
            connection = server.open(route, body_for(route, text, 380, ignore_eos=True, **extras))
            time.sleep(random.Random(index).random() * 0.1)
            return connection.close()
        if extras["stream"]:
            return streamed_text(route, server.stream(route, body))
        return text_of(route, server.post(route, body))

    flags = ("--threads", "1", "--cache-memory", "128KB")
    command = patched(SHORT_MEMORY)
    with Server(model_folder, *flags, command=command) as server, ThreadPoolExecutor(CLIENTS) as pool:
        memory, size = [], REQUESTS // ROUNDS
        for start in range(0, REQUESTS, size):
            indices = range(start, start + size)
            assert list(pool.map(ask, indices)) == [wanted.get(index) for index in indices]
            metrics = server.wait_idle()  # which needs every page to be free or cached
            memory.append(psutil.Process(server.process.pid).memory_info().rss)

    def count(status):
        return sum(metrics.get(f"requests_total:{route}:{status}", 0) for route in ROUTES)

    assert count(200) + count(499) == REQUESTS
    assert count(499) > REQUESTS / 10
    assert metrics["preemptions_total"] > 0
    assert metrics["cached_prompt_tokens_total"] > 0
    assert memory[-1] - memory[1] < 1 << 20  # the first half warms the allocators
