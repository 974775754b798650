"""Peak private memory while loading and answering, beside the packed weights and the cache in use. Linux.

python benchmarks/memory.py MODEL [WEIGHTS]
"""

import re
import sys
import threading
import time
from pathlib import Path

from longstride import LLM, SamplingParams

PROMPT = list(range(100, 612))


def private_bytes():
    return 1024 * int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def watch(samples):
    while True:
        samples.append(private_bytes())
        time.sleep(0.01)


def main(model, weights="auto"):
    samples = []
    threading.Thread(target=watch, args=(samples,), daemon=True).start()
    start = time.perf_counter()
    with LLM(model, weights=weights) as llm:
        seconds, loading = time.perf_counter() - start, max(samples)
        llm.complete(PROMPT, SamplingParams(max_tokens=32, ignore_eos=True))
        engine = llm._session.engine
        packed = engine.program.weight_bytes
        cache = (engine.pool.size - engine.pool.free) * engine.program.page_bytes
        print(f"loaded in {seconds:.1f} s; weights {packed / 1e6:.0f} MB; cache in use {cache / 1e6:.0f} MB")
        print(f"peak while loading:   weights + {(loading - packed) / 1e6:.0f} MB")
        print(f"peak while answering: weights + cache + {(max(samples) - packed - cache) / 1e6:.0f} MB")


if __name__ == "__main__":
    main(*sys.argv[1:])
