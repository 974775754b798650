"""The Prometheus metrics: what requests meet on the HTTP side, and the backend's own counts."""

import time
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from longstride.session.backend import Stats
from longstride.session.events import Completion

_FIRST_TOKEN_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 300)
_TOKEN_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.015, 0.025, 0.04, 0.06, 0.1, 0.15, 0.25, 0.5, 1, 2.5)


class Metrics:
    def __init__(self, model: str, max_queue: int) -> None:
        self._registry = registry = CollectorRegistry()
        self._stats: Stats | None = None
        registry.register(self)
        ProcessCollector(registry=registry)
        Gauge("longstride_model_info", "The model served.", ["model"], registry=registry).labels(model).set(1)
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
        self.first_token = Histogram(
            "longstride_time_to_first_token_seconds",
            "From a request's acceptance to its first token.",
            buckets=_FIRST_TOKEN_BUCKETS,
            registry=registry,
        )
        self._per_token = Histogram(
            "longstride_time_per_token_seconds",
            "An answer's mean time for each token after its first.",
            buckets=_TOKEN_BUCKETS,
            registry=registry,
        )
        self._prompt_tokens = Counter(
            "longstride_prompt_tokens", "Prompt tokens of finished answers.", registry=registry
        )
        self._cached_tokens = Counter(
            "longstride_cached_prompt_tokens", "Those that came from the prefix cache.", registry=registry
        )

    def record(self, result: Completion, decode_seconds: float) -> None:
        self._prompt_tokens.inc(len(result.prompt_token_ids))
        self._cached_tokens.inc(result.cached_tokens)
        if len(result.token_ids) > 1:
            self._per_token.observe(decode_seconds / (len(result.token_ids) - 1))

    def render(self, stats: Stats | None) -> bytes:
        self._stats = stats
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        if (stats := self._stats) is None:
            return
        yield GaugeMetricFamily("longstride_sequences_running", "Answers in the batch.", stats.running)
        yield GaugeMetricFamily("longstride_sequences_waiting", "Answers waiting for a place.", stats.waiting)
        prefill = GaugeMetricFamily("longstride_prefill_tokens", "Of prompts being read.", labels=["state"])
        prefill.add_metric(["read"], stats.prefill_read)
        prefill.add_metric(["unread"], stats.prefill_total - stats.prefill_read)
        yield prefill
        pages = GaugeMetricFamily("longstride_cache_pages", "Pages of the KV cache.", labels=["state"])
        pages.add_metric(["used"], stats.pages_used)
        pages.add_metric(["cached"], stats.pages_cached)
        pages.add_metric(["free"], stats.pages_free)
        yield pages
        for name, meaning, value in (
            ("preemptions", "Answers sent back to wait because the cache was full.", stats.preemptions),
            ("generated_tokens", "Tokens generated.", stats.generated_tokens),
            ("decode_steps", "Steps that gave tokens, counted for each answer.", stats.decode_steps),
        ):
            yield CounterMetricFamily(f"longstride_{name}", meaning, value)
        for name, counts in (("drafted", stats.drafted), ("accepted", stats.accepted)):
            family = CounterMetricFamily(f"longstride_{name}_tokens", f"Guesses {name}.", labels=["drafter"])
            for drafter, count in counts.items():
                family.add_metric([drafter], count)
            yield family
        steps = CounterMetricFamily(
            "longstride_drafter_steps", "Steps in which it worked, or why not.", labels=["drafter", "state"]
        )
        for labels, count in stats.drafter_steps.items():
            steps.add_metric(labels, count)
        yield steps
        if stats.replicas is not None:
            yield GaugeMetricFamily("longstride_replicas", "Replicas that take requests.", stats.replicas)
            yield CounterMetricFamily(
                "longstride_failovers", "Times that a request lost its replica.", stats.failovers
            )
