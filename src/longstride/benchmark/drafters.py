"""Measures what each drafter adds: every prompt is answered plainly, then with one more drafter at a time."""

import time
from dataclasses import dataclass, replace
from statistics import geometric_mean

from longstride.benchmark.driver import start
from longstride.engine.request import Request
from longstride.engine.step import Engine
from longstride.loading.load import make_speculator
from longstride.loading.model import Model
from longstride.loading.options import EngineOptions
from longstride.speculation.speculator import Speculator


@dataclass(frozen=True)
class DrafterGain:
    """The speed of decoding with this drafter and those before it, as geometric means over the prompts."""

    drafter: str
    speed_up: float
    tokens_per_step: float
    same_answers: bool


@dataclass(frozen=True)
class _Run:
    tokens: list[int]
    seconds: float  # after the first token
    tokens_per_step: float


def measure_drafters(
    model: Model, engine: Engine, options: EngineOptions, requests: list[Request]
) -> list[DrafterGain]:
    used = {"grammar": any(r.grammar for r in requests), "prediction": any(r.prediction for r in requests)}
    used |= {"mtp": model.head is not None, "model": model.draft is not None}
    names = [name for name in options.drafter_choices() if isinstance(name, str) and used.get(name, True)]
    if engine.speculator is None:
        return []
    costs = engine.speculator.planner.meter.costs
    speculators = [
        make_speculator(model, replace(options, drafters=names[: i + 1]), costs) for i in range(len(names))
    ]
    rounds = [[_run(model, engine, request, each) for each in (None, *speculators)] for request in requests]
    rounds = [runs for runs in rounds if runs[0].tokens_per_step]  # one token is no decoding
    return [
        DrafterGain(
            name,
            geometric_mean(runs[0].seconds / runs[index].seconds for runs in rounds),
            geometric_mean(runs[index].tokens_per_step for runs in rounds),
            all(runs[index].tokens == runs[0].tokens for runs in rounds),
        )
        for index, name in enumerate(names if rounds else (), 1)
    ]


def _run(model: Model, engine: Engine, request: Request, speculator: Speculator | None) -> _Run:
    engine.speculator = speculator
    sequence = start(engine, model, request)
    began = time.perf_counter()
    while engine.busy:
        engine.step()
    decoded = max(0, len(sequence.tokens) - sequence.prompt_length - 1)
    return _Run(sequence.tokens, time.perf_counter() - began, decoded / max(1, sequence.steps - 1))
