"""Embedding texts of mixed length: Longstride, sentence-transformers, llama.cpp and ONNX Runtime, in turns.

python benchmarks/embeddings.py MODEL [--llama-server PATH --gguf Q8_0_FILE] [--onnx FILE...]

Each peer first tries its set-ups, and then races with its best. ONNX files must be of a mean-pooled model.
"""

import argparse
import json
import math
import random
import sys
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import torch
from sentence_transformers import SentenceTransformer
from serving import serve

from longstride import LLM

PROSE = Path(__file__).parents[1] / "tests/models/prose.txt"
SHORTEST, LONGEST = 4, 200  # in words: from a query to a chunk
BATCH_SIZES = (1, 2, 4, 8, 32)
SLOTS_AND_ROWS = ((1, 256), (2, 256), (4, 256), (8, 512), (32, 2048))  # of a pass of llama.cpp


def mixed_texts(count):
    words, rng = PROSE.read_text().split(), random.Random(0)
    lengths = [round(math.exp(rng.uniform(math.log(SHORTEST), math.log(LONGEST)))) for _ in range(count)]
    return [" ".join(words[(at := rng.randrange(len(words) - n)) : at + n]) for n in lengths]


def served(stack, command):
    """Starts a server, and returns a function that embeds through it."""
    client = serve(stack, command)
    return lambda texts: [item.embedding for item in client.embeddings.create(model="m", input=texts).data]


def onnx_session(path, threads):
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def onnx_embed(session, tokenizer, size, texts):
    """Batches texts of like length, as sentence-transformers does, so that there is little padding."""
    order, vectors = np.argsort([len(text) for text in texts]), []
    for start in range(0, len(texts), size):
        batch = tokenizer(
            [texts[at] for at in order[start : start + size]], padding=True, return_tensors="np"
        )
        states = session.run(None, {each.name: batch[each.name] for each in session.get_inputs()})[0]
        vectors.extend(batch["attention_mask"][:, None].astype(np.float32) @ states)
    return np.concatenate(vectors)[np.argsort(order)]


def contestants(args, stack, reference):
    """Returns each engine's set-ups, by name."""
    models = {"float32": reference}
    if torch.ops.mkldnn._is_mkldnn_bf16_supported():  # elsewhere it is emulated, and many times slower
        halved = {"dtype": torch.bfloat16}
        models["bfloat16"] = SentenceTransformer(args.model, device="cpu", model_kwargs=halved)
    ours = [sys.executable, "-m", "longstride", "serve", args.model, "--threads", args.threads]
    engines = {
        "longstride": {"default": stack.enter_context(LLM(args.model, threads=args.threads)).embed},
        "longstride serve": {"default": served(stack, ours)},
    }
    for name, model in models.items():
        setups = {f"batch {size}": partial(model.encode, batch_size=size) for size in BATCH_SIZES}
        engines[f"sentence-transformers {name}"] = setups
    if args.llama_server:
        command = [args.llama_server, "-m", args.gguf, "--embedding", "--cache-ram", 0, "-t", args.threads]
        flags = [
            f"-np {slots} -c {slots * 512} -b {rows} -ub {rows} -fa {flash}"
            for slots, rows in SLOTS_AND_ROWS
            for flash in ("on", "off")
        ]
        engines["llama.cpp"] = {each: served(stack, command + each.split()) for each in flags}
    for path in args.onnx:
        embed = partial(onnx_embed, onnx_session(path, args.threads), reference.tokenizer)
        setups = {f"batch {size}": partial(embed, size) for size in BATCH_SIZES}
        engines[f"ONNX Runtime {Path(path).name}"] = setups
    return engines


def timed(embed, texts):
    time.sleep(0.25)  # the last engine's threads may still be spinning
    start = time.perf_counter()
    vectors = embed(texts)
    return time.perf_counter() - start, vectors


def best_of(setups, texts):
    for embed in setups.values():
        embed(texts[:8])  # pages the weights in
    return min(setups, key=lambda name: timed(setups[name], texts)[0])


def unit(vectors):
    vectors = np.asarray(vectors, np.float64)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--texts", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--llama-server", help="llama.cpp's llama-server, built for this processor")
    parser.add_argument("--gguf", help="the same model for llama.cpp")
    parser.add_argument("--onnx", nargs="*", default=[], help="the same model for ONNX Runtime")
    args = parser.parse_args()

    torch.set_num_threads(args.threads)
    texts, reference = mixed_texts(args.texts), SentenceTransformer(args.model, device="cpu")
    tokens = sum(map(len, reference.tokenizer(texts)["input_ids"]))
    with ExitStack() as stack:
        engines = contestants(args, stack, reference)
        best = {name: best_of(setups, texts[: len(texts) // 2]) for name, setups in engines.items()}
        rounds = [{n: timed(engines[n][best[n]], texts) for n in engines} for _ in range(args.rounds)]
    exact = unit(rounds[0]["sentence-transformers float32"][1])
    print(json.dumps({"texts": len(texts), "tokens": tokens}))
    for name in engines:
        rate = tokens / median(times[name][0] for times in rounds)
        ratio = median(times[name][0] / times["longstride"][0] for times in rounds)
        cosine = (unit(rounds[0][name][1]) * exact).sum(axis=1).min()
        print(
            f"{name:<36}{rate:7.0f} tokens/s  ours is {ratio:.2f}x  least cosine {cosine:.4f}   {best[name]}"
        )


if __name__ == "__main__":
    main()
