"""Prefill of 512 tokens: Longstride, transformers in bfloat16 and llama.cpp, taking turns.

python benchmarks/prefill_peers.py MODEL [--llama-bench PATH --gguf Q8_0_FILE]
"""

import argparse
import json
import random
import subprocess
import time
from statistics import median

import torch
from transformers import AutoModelForCausalLM

from longstride import LLM, SamplingParams

TOKENS = 512


def rate(run):
    prompt = random.choices(range(100, 10_000), k=TOKENS)  # never the same, so never cached
    start = time.perf_counter()
    run(prompt)
    return TOKENS / (time.perf_counter() - start)


def llama_cpp_rate(args):
    command = [args.llama_bench, "-m", args.gguf, "-t", str(args.threads), "-p", str(TOKENS)]
    command += ["-n", "0", "-r", "1", "--no-warmup", "-o", "json"]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)[0]["avg_ts"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--dtype", default="bfloat16", help="for transformers")
    parser.add_argument("--llama-bench", help="llama.cpp's llama-bench, built for this processor")
    parser.add_argument("--gguf", help="the same model for llama.cpp")
    args = parser.parse_args()

    torch.set_num_threads(args.threads)
    torch.set_grad_enabled(False)
    peer = AutoModelForCausalLM.from_pretrained(args.model, dtype=getattr(torch, args.dtype))
    peer(torch.tensor([[1, 2]]))  # pages the weights in
    llm = LLM(args.model, threads=args.threads)
    engines = {
        "longstride": lambda: rate(lambda prompt: llm.complete(prompt, SamplingParams(max_tokens=1))),
        "transformers": lambda: rate(lambda prompt: peer(torch.tensor([prompt]), logits_to_keep=1)),
    }
    if args.llama_bench:
        engines["llama.cpp"] = lambda: llama_cpp_rate(args)

    rounds = [{name: measure() for name, measure in engines.items()} for _ in range(args.rounds)]
    for name in engines:
        ratio = median(rates["longstride"] / rates[name] for rates in rounds)
        print(f"{name:<14}{median(rates[name] for rates in rounds):8.1f} tokens/s   ours is {ratio:.2f}x")


if __name__ == "__main__":
    main()
