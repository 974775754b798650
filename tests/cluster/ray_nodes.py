"""A Ray cluster of real processes, started as the docs say, and a view of what it does on the network."""

import os
import re
import secrets
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from tests.server.harness import eventually

ADDRESS = "127.0.0.1:6379"
TOKEN = {"RAY_AUTH_TOKEN": secrets.token_hex(32)}
QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
# Ray refuses to add a node under that last setting. Without it, it would seek a route to a public address.
RAY_ON_LOOPBACK = """
from ray._private import ray_constants, services
from ray.scripts.scripts import main

ray_constants.ENABLE_RAY_CLUSTER = True
services.node_ip_address_from_perspective = lambda address=None: "127.0.0.1"
main()
"""
PROMPT_HEALTH_CHECKS = {"RAY_health_check_initial_delay_ms": "0", "RAY_health_check_period_ms": "200"}
# Run by each of Ray's workers. While the file `gate` holds a count, answers stop about there.
GATED = """
import sys

if any("default_worker" in argument for argument in sys.orig_argv):
    import os, pathlib, time
    from longstride.engine.step import Engine

    folder, step = pathlib.Path(__file__).parent, Engine.step

    def gated(self):
        (folder / f"threads-{os.getpid()}").write_text(str(self.program.runtime.threads))
        gate = int((folder / "gate").read_text() or 0)
        lengths = [len(one.tokens) - one.prompt_length for one in self.scheduler.running]
        if self.scheduler.waiting or min(lengths) < gate:
            step(self)
        else:
            time.sleep(0.01)

    Engine.step = gated
"""


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        self.nodes = []
        (folder / "ray_bootstrap_config.yaml").write_text("{}")
        (folder / "sitecustomize.py").write_text(GATED)
        self.open_gate()
        paths = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
        self.env = os.environ | QUIET | TOKEN | PROMPT_HEALTH_CHECKS
        self.env |= {"HOME": str(folder), "PYTHONPATH": paths}

    def hold_answers_at(self, tokens):
        (self.folder / "gate").write_text(str(tokens))

    def open_gate(self):
        self.hold_answers_at(1 << 30)

    def threads(self, replica):
        """Of one that has taken a step."""
        return int(eventually((self.folder / f"threads-{replica.pid}").read_text))

    def run(self, code, *arguments):
        """Starts a Python program. Its output goes to the file `log` of the process returned."""
        log = self.folder / f"{len(list(self.folder.glob('*.log')))}.log"
        with log.open("w") as file:
            command = [sys.executable, "-c", code, *arguments]
            process = psutil.Popen(command, env=self.env, stdout=file, stderr=subprocess.STDOUT)
        process.log = log
        return process

    def add_node(self, cpus):
        place = ["--address", ADDRESS] if self.nodes else ["--head", "--include-dashboard=false"]
        sizes = ["--num-cpus", str(cpus), "--object-store-memory", str(100 << 20)]
        ports = ["--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"]  # any free
        node = self.run(RAY_ON_LOOPBACK, "start", "--block", *place, *sizes, *ports, '--resources={"TPU": 0}')
        self.nodes.append(node)
        eventually(lambda: node.poll() is not None or "Ray runtime started" in node.log.read_text())
        assert node.poll() is None, node.log.read_text()
        return node


def kill(process):
    """With all that it started, and with no goodbyes."""
    with suppress(psutil.NoSuchProcess):
        family = [process, *process.children(recursive=True)]
        for action in (psutil.Process.suspend, psutil.Process.kill):
            for member in family:
                with suppress(psutil.NoSuchProcess):
                    action(member)


def living(processes, title=""):
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.status() != psutil.STATUS_ZOMBIE and re.search(title, " ".join(process.cmdline())):
                found.append(process)
    return found


def engines(process, application="longstride-"):
    """The replicas below a node, or below a server with a private Ray."""
    return living(process.children(recursive=True), f"ServeReplica:{application}.*Engine")


def open_to_others():
    """Listening sockets that another machine could reach, if this one had a network."""
    listening = [one for one in psutil.net_connections() if one.status == psutil.CONN_LISTEN]
    assert listening
    loopback = ("127.0.0.1", "::1", "::ffff:127.0.0.1")
    return [
        (psutil.Process(one.pid).cmdline()[:3], one.laddr)
        for one in listening
        if one.laddr.ip not in loopback
    ]


def tries_to_leave():
    """The kernel counts each connection, datagram and name look-up that found no route out of here."""
    names, values = (line.split() for line in Path("/proc/net/snmp").read_text().splitlines()[:2])
    six = Path("/proc/net/snmp6")
    found = re.search(r"Ip6OutNoRoutes\s+(\d+)", six.read_text()) if six.exists() else None
    return int(values[names.index("OutNoRoutes")]) + (int(found[1]) if found else 0)
