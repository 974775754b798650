"""`longstride doctor`: what this machine offers, and how fast a model should decode on it."""

import os
import re
from decimal import Decimal
from typing import TYPE_CHECKING, Annotated

from typer import Option

from longstride.cli import options
from longstride.cli.terminal import printable
from longstride.errors import LongstrideError, OptionError

if TYPE_CHECKING:
    from longstride.benchmark.bandwidth import Bandwidth

_USUAL_SIZES = ("360M", "1.7B", "4B", "8B", "32B")
_SIZE = re.compile(r"(\d{1,6}(?:\.\d{0,6})?|\.\d{1,6}) *([MBT])")
_UNITS = {"M": 10**6, "B": 10**9, "T": 10**12}


def doctor(
    size: Annotated[
        list[str] | None,
        Option(metavar="PARAMETERS", help="Forecast for this size, as in 360M or 8B. May be repeated."),
    ] = None,
    threads: options.Threads = None,
) -> None:
    """Describe this machine, and forecast how fast a model will decode on it."""
    sizes = {text.strip().upper(): _parameters(text) for text in size or _USUAL_SIZES}

    from longstride import _native, machine
    from longstride.benchmark.bandwidth import measure_bandwidth
    from longstride.loading.options import EngineOptions

    runtime = EngineOptions(threads=threads).make_runtime()
    available, total, quota = machine.available_memory(), machine.total_memory(), machine.cpu_quota()
    try:
        bandwidth = measure_bandwidth(runtime, available // 2)
    except MemoryError as error:
        raise LongstrideError("Not enough memory to measure its bandwidth.") from error
    facts = {
        "processor": printable(machine.cpu_name()),
        "instruction set": f"{runtime.isa} (this processor runs {', '.join(_native.instruction_sets())})",
        "usable cores": f"{machine.usable_threads()} (the machine has {os.cpu_count()} logical)",
        "CPU quota": "none" if quota is None else f"{quota:.3g} CPUs",
        "memory": f"{machine.format_size(available)} available of {machine.format_size(total)}",
        "read bandwidth": f"{bandwidth.reading / 1e9:.1f} GB/s with {runtime.threads} "
        + ("thread" if runtime.threads == 1 else "threads"),
    }
    print(*(f"{name:<17}{value}" for name, value in facts.items()), sep="\n")
    print("", *forecast(bandwidth, sizes, available), sep="\n")


def forecast(bandwidth: "Bandwidth", sizes: dict[str, int], available: int) -> list[str]:
    from longstride.benchmark.bandwidth import weight_bytes
    from longstride.checkpoints.scheme import WEIGHT_FORMATS
    from longstride.machine import format_size

    def cell(parameters: int, weights: str) -> str:
        rate, size = bandwidth.decode_rate(parameters, weights), weight_bytes(parameters, weights)
        figure = f"{rate:.0f}" if rate >= 10 else f"{rate:.2g}"
        return f"{figure:>10} {f'({format_size(size)})' + '*' * (size > available):<11}"

    rows = [
        f"{name:>10}" + "".join(cell(parameters, weights) for weights in WEIGHT_FORMATS).rstrip()
        for name, parameters in sizes.items()
    ]
    return [
        "Tokens a second to expect, and the size of the weights:",
        "",
        "parameters" + "".join(f"{weights:>10}{'':12}" for weights in WEIGHT_FORMATS).rstrip(),
        *rows,
        *(["", "* More than the available memory."] if any("*" in row for row in rows) else []),
        "",
        "That is one answer with a short context, before speculation speeds it up.",
        "`longstride bench MODEL` measures a real model.",
    ]


def _parameters(text: str) -> int:
    match = _SIZE.fullmatch(text.strip().upper())
    if match and (count := int(Decimal(match[1]) * _UNITS[match[2]])) >= _UNITS["M"]:
        return count
    raise OptionError(f"--size takes a count of parameters from 1M up, as in 360M or 8B, not {text!r}.")
