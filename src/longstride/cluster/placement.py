"""Checks that the replicas fit, since Ray would wait for more CPUs for ever."""

from longstride.errors import OptionError


def threads_for(replicas: int, threads: int | None, free_cpus: list[int]) -> int:
    """Returns each replica's threads: those asked for, or the most that fit. `free_cpus` is by node."""
    for each in [threads] if threads else range(max(free_cpus, default=0), 0, -1):
        if sum(cpus // each for cpus in free_cpus) >= replicas:
            return each
    free = " + ".join(map(str, sorted(filter(None, free_cpus), reverse=True))) or "0"
    raise OptionError(
        f"Too few CPUs for --replicas {replicas} with --threads {threads or 1}: each replica needs its "
        f"threads on one node, and Ray has {free} free."
    )


def cores_for(reserved: float, node_cpus: float, node_cores: int) -> int:
    """Returns a replica's share of its node's physical cores. Ray's CPUs are often hardware threads."""
    return max(1, int(min(reserved, reserved * node_cores / node_cpus)))
