"""Reads a server's /metrics, whatever answers at that address."""

import asyncio
import time
from dataclasses import dataclass

import httpx2
from prometheus_client.parser import text_string_to_metric_families

from longstride.cli.address import BROKEN, NOT_OURS, Address, connect_problem

_MAX_BYTES = 1 << 22  # ours are about 12 KB for each model
_LARGEST = 1e18
_PREFIX = "longstride_"


class UnreadableError(Exception):
    """Says why there is no reading this time."""


@dataclass(frozen=True)
class Reading:
    time: float  # by the monotonic clock
    samples: dict[str, list[tuple[dict[str, str], float]]]  # labels and values, by name less its prefix

    @classmethod
    def parse(cls, data: bytes, at: float) -> "Reading":
        reading = cls(at, {})
        try:
            for family in text_string_to_metric_families(data.decode()):
                for name, labels, value, *_ in family.samples:
                    if name.startswith(_PREFIX) and 0 <= value < _LARGEST:  # NaN is neither
                        reading.samples.setdefault(name.removeprefix(_PREFIX), []).append((labels, value))
        except Exception as error:  # the parser raises errors of many kinds
            raise UnreadableError(f"{NOT_OURS}: /metrics is not Prometheus text.") from error
        if not reading.by("model_info", "model"):
            raise UnreadableError(f"{NOT_OURS}: its metrics are another program's.")
        return reading

    def __getitem__(self, name: str) -> float:
        """Returns a metric's sum over all labels, or 0."""
        return sum(value for _, value in self.samples.get(name, ()))

    def by(self, name: str, label: str, **where: str) -> dict[str, float]:
        """Returns a metric's sum for each value of a label, among the samples with the labels `where`."""
        sums: dict[str, float] = {}
        for labels, value in self.samples.get(name, ()):
            if label in labels and where.items() <= labels.items():
                sums[labels[label]] = sums.get(labels[label], 0) + value
        return sums

    @property
    def models(self) -> list[str]:
        return list(self.by("model_info", "model"))

    def status_of(self, model: str) -> str:
        """Returns "loaded", "loading" or "unloaded". A server that does not say has its one model loaded."""
        statuses = self.by("model_status", "status", model=model)
        return max(statuses, key=statuses.__getitem__, default="loaded")

    @property
    def loaded(self) -> bool:
        return "generated_tokens_total" in self.samples


class Source:
    def __init__(self, url: str, api_key: str | None = None, timeout: float = 3) -> None:
        self._server = Address(url, api_key)
        self.address = str(self._server)
        self._timeout = timeout

    def connect(self) -> httpx2.AsyncClient:
        """Makes a client that sends the key to this address alone: through no proxy, after no redirect."""
        return httpx2.AsyncClient(headers=self._server.headers, timeout=None, trust_env=False)

    async def read(self, client: httpx2.AsyncClient) -> Reading:
        data, url = bytearray(), self._server.url_of("/metrics")
        try:
            async with asyncio.timeout(self._timeout), client.stream("GET", url) as response:
                self._check(response.status_code)
                async for chunk in response.aiter_raw():
                    data += chunk
                    if len(data) > _MAX_BYTES:
                        raise UnreadableError(f"{NOT_OURS}: /metrics is far too long.")
        except TimeoutError as error:
            raise UnreadableError(f"The server has not answered in {self._timeout:g} s.") from error
        except httpx2.ConnectError as error:
            raise UnreadableError(f"Cannot connect: {connect_problem(error)}.") from error
        except (httpx2.HTTPError, OSError) as error:
            raise UnreadableError(BROKEN) from error
        return Reading.parse(bytes(data), time.monotonic())

    def _check(self, status: int) -> None:
        if status == 401:
            raise UnreadableError(self._server.key_problem)
        if status >= 500:
            raise UnreadableError(f"The server answered {status}.")
        if status != 200:
            raise UnreadableError(f"{NOT_OURS}: /metrics answered {status}.")
