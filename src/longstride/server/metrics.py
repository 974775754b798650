"""The Prometheus metrics: what requests meet on the HTTP side, and each model's own counts.

What belongs to one model has the label `model`, unless the server has no other.
"""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from longstride.session.backend import Stats
from longstride.session.events import Completion
from longstride.session.models import Models, Served

_FIRST_TOKEN_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 300)
_TOKEN_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.015, 0.025, 0.04, 0.06, 0.1, 0.15, 0.25, 0.5, 1, 2.5)

_Kind: TypeAlias = type[GaugeMetricFamily] | type[CounterMetricFamily]


class Metrics:
    def __init__(self, names: Sequence[str], max_queue: int) -> None:
        self._registry = registry = CollectorRegistry()
        self._names = names
        self._models: Models | None = None
        self._stats: dict[str, Stats] = {}
        ProcessCollector(registry=registry)
        Gauge("longstride_queue_limit", "The queue length that refuses requests.", registry=registry).set(
            max_queue
        )
        Gauge("longstride_start_time_seconds", "When the counts began.", registry=registry).set(time.time())
        started = time.monotonic()
        Gauge("longstride_uptime_seconds", "Seconds since then.", registry=registry).set_function(
            lambda: time.monotonic() - started
        )
        self.queue = Gauge("longstride_queue_length", "Answers accepted and not yet sent.", registry=registry)
        self.requests = Counter(
            "longstride_requests", "Requests that have ended.", ["route", "status"], registry=registry
        )
        self.model_requests = Counter(
            "longstride_model_requests",
            "Requests that have been given the model.",
            ["model"],
            registry=registry,
        )
        self.first_token = Histogram(
            "longstride_time_to_first_token_seconds",
            "From a request's acceptance to its first token.",
            ["model"],
            buckets=_FIRST_TOKEN_BUCKETS,
            registry=None,
        )
        self._per_token = Histogram(
            "longstride_time_per_token_seconds",
            "An answer's mean time for each token after its first.",
            ["model"],
            buckets=_TOKEN_BUCKETS,
            registry=None,
        )
        self._prompt_tokens = Counter(
            "longstride_prompt_tokens", "Prompt tokens of finished answers.", ["model"], registry=None
        )
        self._cached_tokens = Counter(
            "longstride_cached_prompt_tokens",
            "Those that came from the prefix cache.",
            ["model"],
            registry=None,
        )
        registry.register(self)

    def record(self, model: str, result: Completion, decode_seconds: float) -> None:
        self._prompt_tokens.labels(model).inc(len(result.prompt_token_ids))
        self._cached_tokens.labels(model).inc(result.cached_tokens)
        if len(result.token_ids) > 1:
            self._per_token.labels(model).observe(decode_seconds / (len(result.token_ids) - 1))

    def record_input(self, model: str, tokens: int) -> None:
        """Counts the tokens that an embedding model or a reranker has read."""
        self._prompt_tokens.labels(model).inc(tokens)

    async def render(self, models: Models | None) -> bytes:
        """`models` is None until the server is ready."""
        if models is not None:
            self._stats = {model.name: await model.stats() for model in models.served}
            self._models, self._names = models, list(self._stats)
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        info = GaugeMetricFamily("longstride_model_info", "A model that is served.", labels=["model"])
        for name in self._names:
            info.add_metric([name], 1)
        yield info
        families: list[Metric] = []
        for metric in (self.first_token, self._per_token, self._prompt_tokens, self._cached_tokens):
            for name in self._names if self._models else ():
                metric.labels(name)  # so that it starts from zero
            families += metric.collect()
        if self._models is not None:
            yield from _residence(self._models)
            families += _engines(self._stats)
        if len(self._names) == 1:
            for sample in (sample for family in families for sample in family.samples):
                sample.labels.pop("model", None)
        yield from families


def _residence(models: Models) -> Iterator[Metric]:
    """Yields which models are in memory, and how they came and went."""
    yield GaugeMetricFamily("longstride_memory_budget_bytes", "For all the models.", models.memory)
    status = GaugeMetricFamily("longstride_model_status", "1 for its status now.", labels=["model", "status"])
    for model in models.served:
        for name in ("loaded", "loading", "unloaded"):
            status.add_metric([model.name, name], model.status == name)
    yield status
    rows: tuple[tuple[_Kind, str, str, Callable[[Served], int]], ...] = (
        (GaugeMetricFamily, "memory_bytes", "Of the budget, set aside for it.", lambda m: m.reserved),
        (
            GaugeMetricFamily,
            "active_requests",
            "Using it, or waiting for its load.",
            lambda m: len(m.users) + len(m.waiting),
        ),
        (CounterMetricFamily, "loads", "Times that it was loaded.", lambda m: m.loads),
        (CounterMetricFamily, "failed_loads", "Times that it could not be.", lambda m: m.failed_loads),
    )
    for kind, name, meaning, value in rows:
        family = kind(f"longstride_model_{name}", meaning, labels=["model"])
        for model in models.served:
            family.add_metric([model.name], value(model))
        yield family


def _engines(stats: dict[str, Stats]) -> Iterator[Metric]:
    def family(
        kind: _Kind, name: str, meaning: str, read: Callable[[Stats], int | Mapping[Any, int]], *labels: str
    ) -> Metric:
        """`read` gives a number or, if there are `labels`, a number for each of their values."""
        made = kind(f"longstride_{name}", meaning, labels=["model", *labels])
        for model, values in ((model, read(one)) for model, one in stats.items()):
            for key, value in (values if isinstance(values, Mapping) else {(): values}).items():
                made.add_metric([model, *(key if isinstance(key, tuple) else [key])], value)
        return made

    gauge, counter = partial(family, GaugeMetricFamily), partial(family, CounterMetricFamily)
    yield gauge("sequences_running", "Answers in the batch.", lambda s: s.running)
    yield gauge("sequences_waiting", "Answers waiting for a place.", lambda s: s.waiting)
    yield gauge(
        "prefill_tokens",
        "Of prompts being read.",
        lambda s: {"read": s.prefill_read, "unread": s.prefill_total - s.prefill_read},
        "state",
    )
    yield gauge(
        "cache_pages",
        "Pages of the KV cache.",
        lambda s: {"used": s.pages_used, "cached": s.pages_cached, "free": s.pages_free},
        "state",
    )
    yield counter(
        "preemptions", "Answers sent back to wait because the cache was full.", lambda s: s.preemptions
    )
    yield counter("generated_tokens", "Tokens generated.", lambda s: s.generated_tokens)
    yield counter(
        "decode_steps", "Steps that gave tokens, counted for each answer.", lambda s: s.decode_steps
    )
    yield counter("drafted_tokens", "Guesses drafted.", lambda s: s.drafted, "drafter")
    yield counter("accepted_tokens", "Guesses accepted.", lambda s: s.accepted, "drafter")
    yield counter(
        "drafter_steps",
        "Steps in which it worked, or why not.",
        lambda s: s.drafter_steps,
        "drafter",
        "state",
    )
    if any(one.replicas is not None for one in stats.values()):
        yield gauge("replicas", "Replicas that take requests.", lambda s: s.replicas or 0)
        yield counter("failovers", "Times that a request lost its replica.", lambda s: s.failovers)
