"""Everything that `longstride bench` shows."""

import time
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

from longstride import machine
from longstride.benchmark.drafters import DrafterGain, measure_drafters
from longstride.benchmark.passes import Speeds, measure_speeds
from longstride.benchmark.prompts import built_in_cases
from longstride.errors import RequestError
from longstride.loading.load import load_model, make_engine
from longstride.loading.options import EngineOptions
from longstride.protocols.cases import Case


@dataclass(frozen=True)
class Report:
    model: str
    weights: str
    kv: str
    draft: str | None
    cpu: str
    isa: str
    threads: int
    weight_bytes: int
    load_seconds: float
    speeds: Speeds
    prompts: int
    drafters: list[DrafterGain]

    def as_json(self) -> dict[str, Any]:
        fields = asdict(self)
        speeds: dict[str, Any] = fields.pop("speeds")
        return fields | speeds


def measure(name: str, options: EngineOptions, rounds: int, depth: int, cases: list[Case] | None) -> Report:
    options = replace(options, disk_cache=None)  # it times computing, in pages that hold no real prefix
    start = time.perf_counter()
    model = load_model(name, options)
    engine = make_engine(model, options)
    load_seconds = time.perf_counter() - start
    requests = [case.request(model) for case in cases or ()]
    for case in built_in_cases() if cases is None else ():
        with suppress(RequestError):  # it does not fit a short context
            requests.append(case.request(model))
    program = model.program
    return Report(
        model=model.name,
        weights=options.weights,
        kv=options.kv_format().name,
        draft=model.drafter,
        cpu=machine.cpu_name(),
        isa=program.runtime.isa,
        threads=program.runtime.threads,
        weight_bytes=program.streamed_bytes,
        load_seconds=load_seconds,
        speeds=measure_speeds(model, engine, rounds, depth),
        prompts=len(requests),
        drafters=measure_drafters(model, engine, options, requests),
    )
