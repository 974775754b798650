"""Starts a server for a benchmark: Longstride's or llama.cpp's, which take the same flags for an address."""

import socket
import subprocess
import time
import urllib.request
from contextlib import suppress

import openai


def serve(stack, command):
    """Returns a client once the server is healthy. It is killed when `stack` closes."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    process = stack.enter_context(
        subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    )
    stack.callback(process.kill)
    while process.poll() is None:
        with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
            return openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="unused", max_retries=0)
        time.sleep(0.1)
    raise SystemExit(f"The server did not start. To see why, run: {' '.join(command)}")
