import os
import subprocess
import sys

import pytest


@pytest.fixture
def start(tmp_path):
    """Starts the command, offline and with an empty cache, and makes sure that it is gone afterwards."""
    processes = []

    def start(*arguments, python=(), env=None, stdin=subprocess.PIPE):
        offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "cache")}
        command = [sys.executable, *python, "-m", "longstride", *map(str, arguments)]
        pipes = {"stdin": stdin, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        processes.append(
            subprocess.Popen(command, env=os.environ | offline | (env or {}), cwd=tmp_path, **pipes)
        )
        return processes[-1]

    yield start
    for process in processes:
        with process:
            process.kill()


@pytest.fixture
def longstride(start):
    """Runs the command to its end. Returns its exit code, standard output and standard error."""

    def run(*arguments, stdin=b"", **options):
        process = start(*arguments, **options)
        out, err = process.communicate(stdin, timeout=60)
        return process.returncode, out.decode(), err.decode()

    return run
