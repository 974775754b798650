"""Times whole passes, and their attention, deep in a context. Random weights will do.

python benchmarks/attention.py MODEL [--depth 8192] [--rows 1,8,128] [--threads 2] [--kv q8|f16]

One page is computed and copied over the whole context, so no long prefill is needed. It also runs on release
922dbed: put that one's sources on PYTHONPATH, and leave out --kv.
"""

import argparse
import random
from importlib.util import find_spec
from statistics import median

from longstride.cache import PAGE_SLOTS, pages_for
from longstride.graph import Span

READ_STREAMS = (1, 2, 4)


def load(name, **options):
    if find_spec("longstride.loading"):
        from longstride.loading.load import load_model
        from longstride.loading.options import EngineOptions
    else:
        from longstride.engine.loading import load_model
        from longstride.engine.options import EngineOptions
    return load_model(name, EngineOptions(drafters="none", **options), progress=False).program


def fill(program, slots):
    """Returns the page tables of a context of `slots`. Its pages lie in order, as after a first prefill."""
    first = range(min(PAGE_SLOTS, program.vocabulary))
    program.run([Span(first, len(first), (), (0,), 1, window_pages=(0,))])
    for store in filter(None, (program.store, program.window_store)):
        for page in range(1, min(store.pages, pages_for(slots))):
            store.copy_page(0, page)
    pages = list(range(pages_for(slots)))
    return pages, [page % program.window_store.pages for page in pages] if program.window_store else []


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--depth", type=int, default=8192, help="the context's length at the end of a pass")
    parser.add_argument("--rows", default="1,8,128", help="up to 32 are a draft, and more are a prefill")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--kv")
    arguments = parser.parse_args()
    depth, kv = arguments.depth, {"kv": arguments.kv} if arguments.kv else {}
    program = load(arguments.model, threads=arguments.threads, context=depth, **kv)
    pages, window_pages = fill(program, depth)

    def run(rows):
        tokens = random.Random(rows).choices(range(program.vocabulary), k=rows)
        nodes, wanted = (rows - 1, rows) if rows <= 32 else (0, 1)
        span = Span(tokens, depth - nodes, range(-1, nodes - 1), pages, wanted, window_pages=window_pages)
        program.run([span])
        return [1e3 * seconds for seconds in program.seconds]

    times = {int(rows): [] for rows in arguments.rows.split(",")}
    reads = {streams: [] for streams in READ_STREAMS}
    for _ in range(arguments.rounds):
        for streams, seconds in reads.items():
            seconds.append(program.runtime.time_reading(program.streamed_matrices, streams))
        for rows, phases in times.items():
            phases.append(run(rows))

    limit = program.streamed_bytes / min(map(median, reads.values())) / 1e9
    cache = program.page_bytes * len(pages) / 1e9
    print(f"{depth} tokens: {cache:.3f} GB of cache beside any windows; read limit {limit:.1f} GB/s")
    for rows, phases in times.items():
        total, (matmul, attention, other) = median(map(sum, phases)), map(median, zip(*phases, strict=True))
        rate = 1e3 * cache / attention
        print(
            f"{rows:4} rows: {total:7.1f} ms, {1e3 * rows / total:6.1f} tokens/s "
            f"({matmul:.1f} matmul, {attention:.1f} attention, {other:.1f} other)"
            + (f"; attention reads {rate:.1f} GB/s, {rate / limit:.0%} of the limit" if rows == 1 else "")
        )


if __name__ == "__main__":
    main()
