"""Prefill and plain decoding of one GGUF file: Longstride and llama.cpp, taking turns.

python benchmarks/gguf_peer.py FILE.gguf --llama-bench PATH
"""

import argparse
import json
import random
import subprocess
import time
from statistics import median

from longstride import LLM, SamplingParams

WARM_UP_TOKENS = 8


def seconds(llm, prompt_tokens, new_tokens):
    prompt = random.choices(range(100, 10_000), k=prompt_tokens)  # never the same, so never cached
    params = SamplingParams(max_tokens=new_tokens, ignore_eos=True, speculate=False)
    start = time.perf_counter()
    llm.complete(prompt, params)
    return time.perf_counter() - start


def our_rates(llm, args):
    """Whole requests, so with the sampling and detokenising that llama-bench leaves out."""
    return {
        "prefill": args.prompt / seconds(llm, args.prompt, 1),
        "decode": args.decode / seconds(llm, 1, args.decode),
    }


def llama_cpp_rates(args):
    """A short prompt comes first, to page the weights in."""
    command = [args.llama_bench, "-m", args.gguf, "-t", str(args.threads), "-n", str(args.decode)]
    command += ["-p", f"{WARM_UP_TOKENS},{args.prompt}", "-r", "1", "--no-warmup", "-o", "json"]
    *_, prefill, decode = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return {"prefill": prefill["avg_ts"], "decode": decode["avg_ts"]}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("gguf")
    parser.add_argument("--llama-bench", required=True, help="llama.cpp's, built for this processor")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--prompt", type=int, default=256, help="tokens to prefill")
    parser.add_argument("--decode", type=int, default=32, help="tokens to generate")
    args = parser.parse_args()

    start = time.perf_counter()
    llm = LLM(args.gguf, threads=args.threads)
    print(f"loaded in {time.perf_counter() - start:.1f} s")
    seconds(llm, WARM_UP_TOKENS, 1)
    rounds = [(our_rates(llm, args), llama_cpp_rates(args)) for _ in range(args.rounds)]
    for phase in ("prefill", "decode"):
        ours, theirs = (median(rates[phase] for rates in side) for side in zip(*rounds, strict=True))
        ratios = sorted(a[phase] / b[phase] for a, b in rounds)
        print(
            f"{phase:<8} longstride {ours:6.1f}  llama.cpp {theirs:6.1f} tokens/s"
            f"   ours is {median(ratios):.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        )


if __name__ == "__main__":
    main()
