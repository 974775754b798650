import os
import resource
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from longstride import machine
from longstride.errors import OptionError

GB = 1 << 30
V2_MOUNT = "30 24 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{content}\n")


def allow_cpus(monkeypatch, cpus):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(cpus), raising=False)


def join_v2(root, group, files):
    write(root, {"proc/self/cgroup": f"0::{group}", "proc/self/mountinfo": V2_MOUNT})
    write(root / "sys/fs/cgroup", files)


def join_v1(root, group, files, subtree="/"):
    controllers = ("cpuset", "cpu,cpuacct", "memory")
    groups = [f"{number}:{name}:{group}" for number, name in enumerate(controllers, 1)]
    mounts = [
        f"31 24 0:27 {subtree} /sys/fs/cgroup/{name} rw - cgroup cgroup rw,{name}" for name in controllers
    ]
    write(root, {"proc/self/cgroup": "\n".join([*groups, "0::/"]), "proc/self/mountinfo": "\n".join(mounts)})
    write(root / "sys/fs/cgroup", files)


@pytest.fixture
def host(tmp_path, monkeypatch):
    """64 cores, and 48 of 64 GB available."""
    allow_cpus(monkeypatch, range(64))
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (resource.RLIM_INFINITY,) * 2)
    write(tmp_path, {"proc/meminfo": f"MemTotal:  {64 << 20} kB\nMemFree: 9 kB\nMemAvailable: {48 << 20} kB"})
    return tmp_path


def test_without_cgroups_the_whole_host_is_usable(host):
    assert (machine.cpu_quota(host), machine.usable_threads(host)) == (None, 64)
    assert (machine.total_memory(host), machine.available_memory(host)) == (64 * GB, 48 * GB)


QUOTAS = [(250000, 2.5, 2), (50000, 0.5, 1), (9000000, 90, 64), (None, None, 64)]


@pytest.mark.parametrize(("microseconds", "quota", "threads"), QUOTAS)
def test_v2_quota(host, microseconds, quota, threads):
    join_v2(host, "/", {"cpu.max": f"{microseconds or 'max'} 100000"})
    assert (machine.cpu_quota(host), machine.usable_threads(host)) == (quota, threads)


@pytest.mark.parametrize(("microseconds", "quota", "threads"), QUOTAS)
@pytest.mark.parametrize(("subtree", "folder"), [("/", "docker/a1/"), ("/docker/a1", ""), ("/other", "")])
def test_v1_quota_wherever_the_group_is_mounted(host, subtree, folder, microseconds, quota, threads):
    files = {
        f"cpu,cpuacct/{folder}cpu.cfs_quota_us": microseconds or -1,
        f"cpu,cpuacct/{folder}cpu.cfs_period_us": 100000,
    }
    join_v1(host, "/docker/a1", files, subtree)
    assert (machine.cpu_quota(host), machine.usable_threads(host)) == (quota, threads)


def test_tightest_ancestor_sets_the_quota(host):
    files = {"a/cpu.max": "8 1", "a/b/cpu.max": "3 1", "a/b/c/cpu.max": "max 1", "a/sibling/cpu.max": "1 1"}
    join_v2(host, "/a/b/c", files)
    assert machine.usable_threads(host) == 3


@pytest.mark.parametrize(("allowed", "threads"), [(range(8), 4), ([0, 4], 1), ([0, 1, 5, 6], 3)])
def test_siblings_count_once(host, monkeypatch, allowed, threads):
    siblings = {f"cpu{cpu}/topology/thread_siblings_list": f"{cpu % 4},{cpu % 4 + 4}" for cpu in range(8)}
    write(host / "sys/devices/system/cpu", siblings)
    allow_cpus(monkeypatch, allowed)
    assert machine.usable_threads(host) == threads


@pytest.mark.parametrize(
    ("levels", "threads"),
    [
        ([("Performance", 6), ("Efficiency", 4)], 6),
        ([("Super", 6), ("Performance", 12)], 18),
        ([("Super", 2), ("Performance", 4), ("Efficiency", 6)], 6),
        ([("", 8), ("", 2)], 8),
        ([], 10),
    ],
)
def test_macos_uses_every_core_that_is_not_an_efficiency_core(host, monkeypatch, levels, threads):
    answers = {"hw.nperflevels": f"{len(levels) or ''}\n", "machdep.cpu.brand_string": "Apple M2\n"}
    for level, (name, cores) in enumerate(levels):
        answers |= {
            f"hw.perflevel{level}.name": f"{name}\n",
            f"hw.perflevel{level}.physicalcpu": f"{cores}\n",
        }
    monkeypatch.delattr(os, "sched_getaffinity")
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 10)
    monkeypatch.setattr(subprocess, "run", lambda command, **_: SimpleNamespace(stdout=answers[command[-1]]))
    assert (machine.usable_threads(host), machine.cpu_name(host)) == (threads, "Apple M2")


def test_cpu_name(host):
    write(host, {"proc/cpuinfo": "model\t\t: 2\nmodel name\t: AMD  EPYC 9B45\nflags\t: fpu"})
    assert machine.cpu_name(host) == "AMD EPYC 9B45"


def test_v2_memory_counts_file_cache_but_not_shared_memory(host):
    files = {
        "a/memory.max": 8 * GB,
        "a/memory.current": 7 * GB,
        "a/memory.stat": f"file {4 * GB}\nshmem {GB}\nactive_file {GB}\ninactive_file {2 * GB}",
        "a/b/memory.max": "max",
        "a/b/memory.high": 6 * GB,
        "a/b/memory.current": GB,
    }
    join_v2(host, "/a/b", files)
    assert (machine.total_memory(host), machine.available_memory(host)) == (6 * GB, 4 * GB)


@pytest.mark.parametrize(("own", "inherited"), [(4 * GB, 4 * GB), (2**63 - 4096, 4 * GB)])
def test_v1_memory(host, own, inherited):
    stat = f"inactive_file 1\nhierarchical_memory_limit {inherited}\ntotal_inactive_file {GB}"
    files = {"memory.limit_in_bytes": own, "memory.usage_in_bytes": 3 * GB, "memory.stat": stat}
    join_v1(host, "/job", {f"memory/job/{name}": value for name, value in files.items()})
    assert (machine.total_memory(host), machine.available_memory(host)) == (4 * GB, 2 * GB)


def test_overdrawn_group_has_nothing_available(host):
    join_v2(host, "/", {"memory.high": GB, "memory.current": 2 * GB})
    assert machine.available_memory(host) == 0


def test_address_space_limit(host, monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (5 * GB, resource.RLIM_INFINITY))
    monkeypatch.setattr(psutil.Process, "memory_info", lambda self: SimpleNamespace(vms=2 * GB))
    assert (machine.total_memory(host), machine.available_memory(host)) == (5 * GB, 3 * GB)


def test_this_machine():
    assert 1 <= machine.usable_threads() <= os.cpu_count()
    assert 0 < machine.available_memory() <= machine.total_memory() <= psutil.virtual_memory().total


@pytest.mark.parametrize(
    ("value", "size"),
    [
        ("512MB", 512 << 20),
        ("2GiB", 2 * GB),
        ("1.5g", 3 << 29),
        (" .5 kb ", 512),
        ("1T", 1 << 40),
        ("4096", 4096),
        ("7B", 7),
        (4096, 4096),
    ],
)
def test_parse_size(value, size):
    assert machine.parse_size(value) == size


@pytest.mark.parametrize(
    "value", ["", "GB", "-1G", "1.5", "2XB", "2iB", "nan", "9" * 5000, 0, -1, True, None]
)
def test_bad_size(value):
    with pytest.raises(OptionError, match="is not a size"):
        machine.parse_size(value)


@pytest.mark.parametrize(
    ("size", "text"),
    [(0, "0 B"), (1023, "1023 B"), (512 << 20, "512 MB"), (GB - 1, "1 GB"), (3 << 29, "1.5 GB")],
)
def test_format_size(size, text):
    assert machine.format_size(size) == text
