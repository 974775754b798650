"""The time to a long prompt's first token: cold, and after a restart with the disk cache.

Each run is a new process. Before a restart the entries are dropped from the system's page cache, where it can
do that, so that they really come from the disk.

    python benchmarks/disk_cache.py MODEL [--tokens 4000] [--threads N] [--folder DIR]
"""

import argparse
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path

from longstride import LLM, SamplingParams

SOURCE = Path(__file__).parents[1] / "src"


@dataclass
class Run:
    load_seconds: float
    first_token_seconds: float
    cached_tokens: int
    answer: list


def run(arguments: argparse.Namespace, folder: str | None) -> Run:
    began = time.perf_counter()
    with LLM(arguments.model, threads=arguments.threads, draft=arguments.draft, disk_cache=folder) as llm:
        load_seconds = time.perf_counter() - began
        text = "".join(path.read_text() for path in sorted(SOURCE.rglob("*.py")))[: 8 * arguments.tokens]
        prompt = llm._session.model.tokenizer.encode(text)[: arguments.tokens]
        began, times = time.perf_counter(), []
        for piece in llm.stream(prompt, SamplingParams(max_tokens=16, seed=0, logprobs=5, ignore_eos=True)):
            times.append(time.perf_counter() - began)
            done = piece.completion
    return Run(load_seconds, times[0], done.cached_tokens, [done.token_ids, done.logprobs])


def in_new_process(arguments: argparse.Namespace, folder: str | None) -> Run:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(run, arguments, folder).result()


def drop_from_memory(files: list[Path]) -> None:
    for path in files if hasattr(os, "posix_fadvise") else ():
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=4000)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--draft")
    parser.add_argument("--folder", help="where to make the cache; by default with the temporary files")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        runs = {"no disk cache": in_new_process(arguments, None), "cold": in_new_process(arguments, folder)}
        files = list(Path(folder).glob("*/*"))
        size = sum(path.stat().st_size for path in files)
        drop_from_memory(files)
        runs["restarted, from disk"] = in_new_process(arguments, folder)
        runs["restarted, page cache"] = in_new_process(arguments, folder)
    plain = runs["no disk cache"]
    print(f"{arguments.model}: {arguments.tokens} tokens, {size / 1e6:.0f} MB on disk")
    print(f"{'':24}{'load':>8}{'first token':>13}{'sooner':>9}{'cached':>8}  same bits")
    for name, one in runs.items():
        seconds, sooner = one.first_token_seconds, plain.first_token_seconds / one.first_token_seconds
        times = f"{one.load_seconds:7.2f}s{seconds:12.2f}s{sooner:8.1f}x"
        print(f"{name:24}{times}{one.cached_tokens:8}  {one.answer == plain.answer}")
    if any(one.answer != plain.answer for one in runs.values()):
        raise SystemExit("The answers differ.")


if __name__ == "__main__":
    main()
