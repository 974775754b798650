"""The processors and memory that this process may use, which in a container is less than the host has.

`root` is the folder that holds /proc and /sys. A file that is absent or unreadable sets no limit.
"""

import os
import platform
import re
import resource
import subprocess
import sys
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path, PurePosixPath

import psutil  # type: ignore[import-untyped, unused-ignore]

from longstride.errors import OptionError

_ROOT = Path("/")
_UNIT_LETTERS = "KMGT"
_SIZE = re.compile(rf"(\d{{1,20}}(?:\.\d{{0,20}})?|\.\d{{1,20}}) *(?:([{_UNIT_LETTERS}])(?:I?B)?|B)?")


def usable_threads(root: Path = _ROOT) -> int:
    """Counts the physical cores within the CPU quota. A throttled worker would stall all the others."""
    cores = _physical_cores(root)
    quota = cpu_quota(root)
    return max(1, cores if quota is None else min(cores, int(quota)))


def cpu_quota(root: Path = _ROOT) -> float | None:
    """The tightest cgroup quota on this process, in CPUs."""
    quotas = []
    for group in _cgroups("cpu", root):
        quota, _, period = _read(group / "cpu.max").partition(" ")
        if not quota:
            quota, period = _read(group / "cpu.cfs_quota_us"), _read(group / "cpu.cfs_period_us")
        # No limit is written as "max" in v2 and as -1 in v1.
        if quota.isdecimal() and period.isdecimal() and int(period) > 0:
            quotas.append(int(quota) / int(period))
    return min(quotas, default=None)


def cpu_name(root: Path = _ROOT) -> str:
    name = re.search(r"^model name\s*:[ \t]*(.+)$", _read(root / "proc/cpuinfo"), re.M)
    if name:
        return " ".join(name[1].split())
    return _sysctl("machdep.cpu.brand_string") or platform.machine() or "unknown"


def total_memory(root: Path = _ROOT) -> int:
    """The most bytes that this process could ever hold."""
    return min(total for total, _ in _memory_limits(root))


def available_memory(root: Path = _ROOT) -> int:
    """The bytes that this process can still take, counting file cache that the system would give up."""
    return max(0, min(available for _, available in _memory_limits(root)))


def parse_size(value: float | str) -> int:
    """Reads bytes from a count, or from text such as "512MB" or "1.5g". Units are powers of 1024."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    match = _SIZE.fullmatch(str(value).strip().upper())
    # A fraction with no unit is a forgotten unit, not a number of bytes.
    if match and (match[2] or match[1].isdecimal()):
        power = _UNIT_LETTERS.index(match[2]) + 1 if match[2] else 0
        size = int(Fraction(match[1]) * (1 << 10 * power))
        if size > 0:
            return size
    raise OptionError(f"{value!r} is not a size. Give a positive number of bytes, or write 512MB or 1.5GB.")


def format_size(size: int) -> str:
    """Writes a size briefly, in the units that `parse_size` reads."""
    amount, unit = float(size), "B"
    for letter in _UNIT_LETTERS:
        if abs(round(amount, 1)) < 1024:
            break
        amount, unit = amount / 1024, f"{letter}B"
    return f"{amount:.1f}".removesuffix(".0") + f" {unit}"


def _physical_cores(root: Path) -> int:
    allowed_cpus = getattr(os, "sched_getaffinity", None)
    if allowed_cpus is None:
        return _fast_mac_cores() or psutil.cpu_count(logical=False) or 1
    cpus = root / "sys/devices/system/cpu"
    # Hardware threads of one core have the same list of siblings.
    return len({_read(cpus / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in allowed_cpus(0)})


def _fast_mac_cores() -> int:
    """Counts a Mac's cores of every kind but efficiency cores, which would set the pace for the others.

    Levels run from the fastest down. The second is "Efficiency" on an M4, but "Performance" on an M5 Max.
    """
    levels = [f"hw.perflevel{level}" for level in range(int(_sysctl("hw.nperflevels") or 0))]
    fast = levels[:1] + [level for level in levels[1:] if _sysctl(f"{level}.name") not in ("Efficiency", "")]
    return sum(int(_sysctl(f"{level}.physicalcpu") or 0) for level in fast)


def _memory_limits(root: Path) -> Iterator[tuple[int, int]]:
    """Yields the total and available bytes of the host, of every cgroup and of the address space."""
    host = _read_counters(root / "proc/meminfo")
    if "MemTotal" in host and "MemAvailable" in host:
        yield host["MemTotal"] * 1024, host["MemAvailable"] * 1024
    else:
        memory = psutil.virtual_memory()
        # macOS compresses other programs' memory on demand, which psutil does not count as available.
        yield memory.total, max(memory.available, memory.total * 2 // 3 if sys.platform == "darwin" else 0)

    for group in _cgroups("memory", root):
        stat = _read_counters(group / "memory.stat")
        # Past memory.high a process survives, but is throttled to a crawl.
        settings = [_read(group / file) for file in ("memory.max", "memory.high", "memory.limit_in_bytes")]
        limits = [int(setting) for setting in settings if setting.isdecimal()]
        if "hierarchical_memory_limit" in stat:  # in v1, covers ancestors that a container cannot see
            limits.append(stat["hierarchical_memory_limit"])
        if limits:
            used = int(_read(group / "memory.current") or _read(group / "memory.usage_in_bytes") or 0)
            # In v1 only the total_ counters include child groups, as the usage does.
            cache = sum(
                stat.get(f"total_{key}", stat.get(key, 0)) for key in ("active_file", "inactive_file")
            )
            yield min(limits), min(limits) - max(0, used - cache)

    address_space, _ = resource.getrlimit(resource.RLIMIT_AS)
    if address_space != resource.RLIM_INFINITY:
        yield address_space, address_space - psutil.Process().memory_info().vms


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """The folders of this process's cgroup and its visible ancestors, in v2 and in v1's `controller`."""
    memberships = {}
    for controllers, path in re.findall(r"^\d+:([^:\n]*):(.*)$", _read(root / "proc/self/cgroup"), re.M):
        if not controllers:
            memberships["cgroup2"] = PurePosixPath(path)
        elif controller in controllers.split(","):
            memberships["cgroup"] = PurePosixPath(path)

    mounts = re.findall(
        r"^(?:\S+ ){3}(\S+) /(\S*) .* - (cgroup2?) \S+ (\S+)$", _read(root / "proc/self/mountinfo"), re.M
    )
    for subtree, mount_point, version, options in mounts:
        if version not in memberships or (version == "cgroup" and controller not in options.split(",")):
            continue
        # A container mounts only its own subtree, while the membership may be a path from the host's root.
        group = memberships[version]
        visible = group.is_relative_to(subtree) and ".." not in group.parts
        relative = group.relative_to(subtree) if visible else PurePosixPath()
        for level in (relative, *relative.parents):
            yield root / mount_point / level


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _read_counters(path: Path) -> dict[str, int]:
    return {key: int(count) for key, count in re.findall(r"^(\w+):? +(\d+)", _read(path), re.M)}


def _sysctl(key: str) -> str:
    """Reads a macOS system setting, which is empty elsewhere, or where this Mac lacks it."""
    if sys.platform != "darwin":
        return ""
    try:
        result = subprocess.run(["/usr/sbin/sysctl", "-n", key], capture_output=True, text=True, check=False)
    except OSError:
        return ""
    return result.stdout.strip()
