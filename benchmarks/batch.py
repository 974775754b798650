"""`longstride batch`: its throughput as a ratio of the Python API's, and its memory as the input grows.

Run it from the repository's root, as `python -m benchmarks.batch`, with nothing else running.

throughput: the two take turns on the same requests, each with a freshly loaded model, so that neither finds
them in a cache. Loading is not timed. The command is timed from its first line of progress to its summary.

memory: the command's peak resident size. By default the model is the tests' tiny one, beside which any growth
stands out. Drafters have bounded caches that fill as a job goes on, so it is measured without them too.

table: processor time and peak resident size of a whole job from CSV to CSV, with the tiny model. The finished
job is then run again from a workbook to a workbook, which reads, checks and writes all rows but answers none.
"""

import argparse
import csv
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import chain
from pathlib import Path

NAMES = ("Ada", "Bruno", "Chen", "Dara", "Elif", "Femi", "Goran", "Hana")
THINGS = ("lamps", "tents", "kettles", "chairs", "bicycles", "radios")
SEED = 1


def requests(count: int, most_tokens: int):
    """Answers of several lengths, so that places in the engine's batch come free one by one."""
    rng = random.Random(0)
    for _ in range(count):
        order = f"{rng.choice(NAMES)} ordered {rng.randrange(2, 9999)} {rng.choice(THINGS)}"
        messages = [{"role": "user", "content": f"Thank this customer: {order}."}]
        yield {"messages": messages, "max_tokens": rng.randint(most_tokens // 3, most_tokens), "seed": SEED}


def run_command(model: str, lines, folder: Path, *flags: str) -> tuple[float, int]:
    """Its seconds after loading, and its peak memory in bytes."""
    source, output = folder / "in.jsonl", folder / "out.jsonl"
    with source.open("w") as file:
        file.writelines(json.dumps(line) + "\n" for line in lines)
    output.unlink(missing_ok=True)
    command = [sys.executable, "-m", "longstride", "batch", model, "-i", source, "-o", output, *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        said = [(time.perf_counter(), line) for line in process.stderr]
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit("".join(line for _, line in said))
    started = next(moment for moment, line in said if line.startswith("Answering"))
    return said[-1][0] - started, peak_bytes(usage)


def peak_bytes(usage) -> int:
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def throughput(args: argparse.Namespace, folder: Path) -> None:
    from longstride import LLM, SamplingParams

    lines = list(requests(args.lines, args.tokens))

    def through_python() -> tuple[float, list[str]]:
        with LLM(args.model) as llm:
            start = time.perf_counter()
            params = [SamplingParams(max_tokens=line["max_tokens"], seed=SEED) for line in lines]
            results = llm.chat([line["messages"] for line in lines], params)
            return time.perf_counter() - start, [result.text for result in results]

    def through_command() -> tuple[float, list[str]]:
        seconds, _ = run_command(args.model, lines, folder)
        records = map(json.loads, (folder / "out.jsonl").read_text().splitlines())
        return seconds, [record["response"]["body"]["choices"][0]["message"]["content"] for record in records]

    ratios = []
    for turn in range(args.rounds):
        ways = (through_python, through_command)
        results = {way: way() for way in (ways[::-1] if turn % 2 else ways)}
        (python, expected), (command, answers) = (results[way] for way in ways)
        if answers != expected:
            raise SystemExit("The answers differ, so their rates cannot be compared.")
        ratios.append(python / command)
        print(f"Python {python:.2f} s, batch {command:.2f} s: {ratios[-1]:.3f}", flush=True)
    print(f"batch keeps {statistics.median(ratios):.1%} of the Python API's throughput (the median).")


def tiny_model(folder: Path) -> str:
    """Its tokenizer splits words, as real ones do. Or its cache of 10,000 words would hold whole prompts."""
    from tests.support.models import random_model

    file = random_model(folder) / "tokenizer.json"
    tokenizer = json.loads(file.read_text())
    tokenizer["pre_tokenizer"]["use_regex"] = True
    file.write_text(json.dumps(tokenizer))
    return str(folder)


def memory(args: argparse.Namespace, folder: Path) -> None:
    model = args.model or tiny_model(folder / "model")
    print(f"{'lines':>7}" + "".join(f"{f'drafters {name}':>16}" for name in args.drafters) + "  (peak MB)")
    for count in args.lines:
        flags = [("--threads", "1", "--drafters", name) for name in args.drafters]
        peaks = [run_command(model, requests(count, 6), folder, *each)[1] for each in flags]
        print(f"{count:>7}" + "".join(f"{peak / 1e6:>16.1f}" for peak in peaks), flush=True)


def table(args: argparse.Namespace, folder: Path) -> None:
    from openpyxl import Workbook

    model = tiny_model(folder / "model")
    flags = ["--template", "{text}", "--max-tokens", "1", "--threads", "1", "--drafters", "none"]
    for count in args.rows:
        book = Workbook(write_only=True)
        sheet = book.create_sheet()
        with (folder / "in.csv").open("w", newline="") as file:
            writer = csv.writer(file)
            texts = (line["messages"][0]["content"] for line in requests(count, 3))
            for row in chain([("id", "text")], ((f"{n:07}", text) for n, text in enumerate(texts))):
                writer.writerow(row)
                sheet.append(row)
        book.save(folder / "in.xlsx")
        for kind in ("csv", "xlsx"):
            files = ["-i", folder / f"in.{kind}", "--table", folder / f"{count}.{kind}"]
            command = [sys.executable, "-m", "longstride", "batch", model, *files, *flags]
            with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
                said = process.stderr.read()
                _, status, usage = os.wait4(process.pid, 0)
            if status or f"{count:,} answered" not in said:
                raise SystemExit(said)
            seconds = usage.ru_utime + usage.ru_stime
            print(
                f"{count:>7} rows of {kind:<4} {seconds:6.1f} s {peak_bytes(usage) / 1e6:6.1f} MB", flush=True
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parts = parser.add_subparsers(required=True)
    part = parts.add_parser("throughput")
    part.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    part.add_argument("--lines", type=int, default=300)
    part.add_argument("--tokens", type=int, default=24, help="the most in an answer")
    part.add_argument("--rounds", type=int, default=5)
    part.set_defaults(measure=throughput)
    part = parts.add_parser("memory")
    part.add_argument("model", nargs="?")
    part.add_argument("--lines", type=int, nargs="+", default=[1000, 5000, 10000, 20000])
    part.add_argument("--drafters", nargs="+", default=["none", "auto"])
    part.set_defaults(measure=memory)
    part = parts.add_parser("table")
    part.add_argument("--rows", type=int, nargs="+", default=[10_000, 100_000])
    part.set_defaults(measure=table)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        args.measure(args, Path(folder))


if __name__ == "__main__":
    main()
