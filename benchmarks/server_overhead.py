"""One stream's decode rate through HTTP, as a ratio of the Python API's.

The two take turns on the same request, so a machine that drifts slows both alike. Speculation is off:
that gives the most chunks a token, and the planner's choices would add noise. Run nothing else meanwhile.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from longstride import LLM, SamplingParams
from longstride.defaults import DEFAULT_MODEL

MESSAGES = [{"role": "user", "content": "Write a long story about a lighthouse keeper."}]


@contextmanager
def serving(model: str, weights: str) -> Iterator[str]:
    command = [sys.executable, "-m", "longstride", "serve", model, "--weights", weights, "--port", "0"]
    with subprocess.Popen([*command, "--api-key", "bench"], stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr is not None
            log = ""
            for line in process.stderr:
                log += line
                if url := re.search(r"curl (http://\S+)", line):
                    yield url[1]
                    return
            raise SystemExit(log)
        finally:
            process.terminate()


def over_http(url: str, settings: dict[str, object]) -> Iterator[str]:
    body = json.dumps({"messages": MESSAGES, "stream": True, **settings}).encode()
    request = urllib.request.Request(url, body, {"Authorization": "Bearer bench"})
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(request, timeout=600) as response:
        for line in response:
            if line.startswith(b"data: {"):
                yield json.loads(line[6:])["choices"][0]["delta"].get("content", "")


def timed(pieces: Iterable[str], tokens: int) -> tuple[str, float]:
    """The text, and tokens a second from the first piece of it to the end."""
    text, first = "", 0.0
    for piece in pieces:
        if piece and not text:
            first = time.perf_counter()
        text += piece
    return text, (tokens - 1) / (time.perf_counter() - first)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    parser.add_argument("--weights", default="auto")
    parser.add_argument("--tokens", type=int, default=64, help="in each answer")
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()

    settings = {"max_tokens": args.tokens, "temperature": 0, "ignore_eos": True, "speculate": False}
    rates: dict[str, list[float]] = {"python": [], "http": []}
    with serving(args.model, args.weights) as url, LLM(args.model, weights=args.weights) as llm:
        ways = {
            "python": lambda: map(str, llm.stream(MESSAGES, SamplingParams(**settings))),
            "http": lambda: over_http(url, settings),
        }
        texts = set()
        for turn in range(args.rounds + 1):
            for name in sorted(ways, reverse=turn % 2 == 1):
                text, rate = timed(ways[name](), args.tokens)
                texts.add(text)
                if turn:  # the first warms up
                    rates[name].append(rate)
    if len(texts) > 1:
        raise SystemExit("The answers differ, so their rates cannot be compared.")

    ratios = [http / python for http, python in zip(rates["http"], rates["python"], strict=True)]
    result = {name: statistics.median(values) for name, values in (*rates.items(), ("ratio", ratios))}
    if args.json:
        print(json.dumps({"model": args.model, **result, "ratios": ratios}))
    else:
        print(
            f"Python {result['python']:.1f} tokens/s, HTTP {result['http']:.1f} tokens/s, ratio "
            f"{result['ratio']:.3f} (medians of {args.rounds} rounds; {min(ratios):.2f} to {max(ratios):.2f})"
        )


if __name__ == "__main__":
    main()
