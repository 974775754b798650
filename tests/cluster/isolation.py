"""Runs pytest in a network namespace that has only loopback, and a process namespace that ends with the run.

As a command, it takes pytest's arguments: python -m tests.cluster.isolation checks/serve_config.py
"""

import os
import socket
import subprocess
import sys
import tempfile

ISOLATED = [
    *("unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"),
    *(["--map-root-user"] if os.geteuid() else []),
    *("sh", "-c", 'ip link set lo up && "$@"; exit', "sh"),
]


def is_isolated():
    return [name for _, name in socket.if_nameindex()] == ["lo"] and os.getpid() < 100


def run_isolated(arguments, **options):
    """A scenario leaves the cluster to the next, so the first failure ends the run."""
    env = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "PYTEST_"))}
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # the paths of Ray's sockets must be short
        env["RAY_TMPDIR"] = folder  # for its logs, and so that no other Ray on this machine is disturbed
        if env.pop("PYTHONDONTWRITEBYTECODE", None):  # each of dozens of processes would compile Ray afresh
            env["PYTHONPYCACHEPREFIX"] = f"{folder}/bytecode"
        pytest = [sys.executable, "-m", "pytest", "--exitfirst", "-p", "no:cacheprovider"]
        return subprocess.run([*ISOLATED, *pytest, *arguments], env=env, **options)


if __name__ == "__main__":
    sys.exit(run_isolated(sys.argv[1:]).returncode)
