"""Seconds to the first token after one photo, from a server: Longstride and llama.cpp, taking turns.

python benchmarks/first_token_picture.py MODEL.gguf MMPROJ.gguf --llama-server PATH [--photo FILE]

llama.cpp first tries its attention kernels on a strip of the photo, and then races with the better.
"""

import argparse
import base64
import io
import itertools
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from statistics import median

from PIL import Image
from serving import serve

SIZE, STRIP = (4032, 3024), (4032, 1000)  # a phone's 12 megapixels
SERIALS = itertools.count(1)


def first_token(client, photo, size):
    """Returns the seconds and the prompt's tokens. The photo shifts each time, so nothing is cached."""
    shift = next(SERIALS)
    photo.crop((shift, shift, shift + size[0], shift + size[1])).save(
        file := io.BytesIO(), "JPEG", quality=90
    )
    url = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What is this?"}]
    start = time.perf_counter()
    reply = client.chat.completions.create(
        model="m", messages=[{"role": "user", "content": content}], max_tokens=1
    )
    return time.perf_counter() - start, reply.usage.prompt_tokens


def longest_pause(client, photo):
    """Returns the longest that a stream waits for a token while a photo is read."""
    fields = {"model": "m", "prompt": "Once", "max_tokens": 7000, "extra_body": {"ignore_eos": True}}
    with client.completions.create(**fields, stream=True) as stream, ThreadPoolExecutor(1) as thread:
        next(stream)
        reading = thread.submit(first_token, client, photo, STRIP)
        times = [time.perf_counter() for _ in itertools.takewhile(lambda _: not reading.done(), stream)]
        reading.result()
    return max(after - before for before, after in itertools.pairwise(times))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("gguf")
    parser.add_argument("mmproj")
    parser.add_argument("--llama-server", required=True, help="built for this processor")
    parser.add_argument("--photo", help="it is resized to 12 megapixels (default: a fractal)")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    photo = Image.open(args.photo) if args.photo else Image.effect_mandelbrot((800, 600), (-2, -1, 1, 1), 50)
    photo = photo.convert("RGB").resize(SIZE)
    shared = ["--mmproj", args.mmproj, "--threads", args.threads]
    with ExitStack() as stack:
        ours = serve(stack, [sys.executable, "-m", "longstride", "serve", args.gguf, *shared])
        command = [args.llama_server, "-m", args.gguf, *shared, "--parallel", 1, "--flash-attn"]
        peers = {mode: serve(stack, [*command, mode]) for mode in ("on", "off")}
        trials = {mode: first_token(peer, photo, STRIP)[0] for mode, peer in peers.items()}
        print(*(f"flash attention {mode}: {seconds:.2f} s on the strip." for mode, seconds in trials.items()))
        print(f"longstride: {first_token(ours, photo, STRIP)[0]:.2f} s, with the loading of its encoder")
        best = peers[min(trials, key=trials.get)]
        rounds = [[first_token(client, photo, SIZE) for client in (ours, best)] for _ in range(args.rounds)]
        print(f"longstride's longest pause in another stream: {longest_pause(ours, photo):.2f} s")
    for name, side in zip(("longstride", "llama.cpp"), zip(*rounds, strict=True), strict=True):
        print(f"{name:<11}{median(seconds for seconds, _ in side):6.2f} s for {side[0][1]} tokens")
    ratios = sorted(theirs[0] / own[0] for own, theirs in rounds)
    print(f"ours comes {median(ratios):.2f}x sooner ({ratios[0]:.2f} to {ratios[-1]:.2f})")


if __name__ == "__main__":
    main()
