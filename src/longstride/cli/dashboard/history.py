"""Tracks what changed between readings. Counters are compared only within one life of the server."""

from collections import Counter, deque
from dataclasses import dataclass

from longstride.cli.dashboard.source import Reading

_KEPT = 1000  # points: wider than any screen
_RECENT_SECONDS = 60


@dataclass(frozen=True)
class Point:
    """One interval's rates. None is a gap: the server was away, or nothing happened that has a latency."""

    tokens_per_second: float | None = None
    first_token: float | None = None  # seconds: the mean of those that came in the interval
    per_token: float | None = None


@dataclass(frozen=True)
class DrafterShare:
    tokens_per_step: float
    right: float | None  # of its guesses
    idle: str | None  # the commonest reason, if it was idle in most steps


class History:
    def __init__(self) -> None:
        self.points: deque[Point] = deque(maxlen=_KEPT)
        self.restarts = 0
        self._recent: deque[Reading] = deque()  # of the last minute, all since the last restart
        self._missed = False

    @property
    def latest(self) -> Reading | None:
        return self._recent[-1] if self._recent else None

    def miss(self) -> None:
        self.points.append(Point())
        self._missed = True

    def add(self, reading: Reading) -> None:
        last = self.latest
        if last and _restarted(last, reading):
            self.restarts += 1
            self._recent.clear()
            last = None
        self.points.append(_between(last, reading) if last and not self._missed else Point())
        self._missed = False
        self._recent.append(reading)
        while self._recent[0].time < reading.time - _RECENT_SECONDS:
            self._recent.popleft()

    def recent_ratio(self, above: str, below: str) -> float | None:
        """Returns the ratio of two counters' growth in the last minute."""
        return _ratio(self._recent[0], self._recent[-1], above, below) if self._recent else None

    def tokens_per_second(self) -> dict[str, float]:
        """Returns each model's rate between the last two readings, where there are several."""
        if len(self._recent) < 2:
            return {}
        last, now = self._recent[-2], self._recent[-1]
        before, after = (one.by("generated_tokens_total", "model") for one in (last, now))
        return {name: max(after[name] - before.get(name, 0), 0) / (now.time - last.time) for name in after}

    def drafters(self) -> dict[str, DrafterShare]:
        """Returns what each drafter added to a step in the last minute."""
        if not self._recent:
            return {}
        first, last = self._recent[0], self._recent[-1]
        accepted, drafted = (
            Counter(last.by(name, "drafter")) - Counter(first.by(name, "drafter"))
            for name in ("accepted_tokens_total", "drafted_tokens_total")
        )
        steps = last["decode_steps_total"] - first["decode_steps_total"]
        return {
            name: DrafterShare(
                accepted[name] / steps if steps > 0 else 0.0,
                min(accepted[name] / drafted[name], 1.0) if drafted[name] else None,
                _why_idle(first, last, name),
            )
            for name in last.by("drafted_tokens_total", "drafter")
        }


def _why_idle(first: Reading, last: Reading, drafter: str) -> str | None:
    before, now = (Counter(one.by("drafter_steps_total", "state", drafter=drafter)) for one in (first, last))
    steps = now - before
    working = steps.pop("working", 0)
    return steps.most_common(1)[0][0] if steps.total() > working else None


def _restarted(last: Reading, now: Reading) -> bool:
    """Whether the server restarted. A busy new one may already have passed the old one's counts."""
    return (
        now["start_time_seconds"] != last["start_time_seconds"]
        or now["generated_tokens_total"] < last["generated_tokens_total"]
    )


def _between(last: Reading, now: Reading) -> Point:
    tokens = now["generated_tokens_total"] - last["generated_tokens_total"]
    first_token, per_token = (
        _ratio(last, now, f"{name}_sum", f"{name}_count")
        for name in ("time_to_first_token_seconds", "time_per_token_seconds")
    )
    return Point(tokens / (now.time - last.time) if now.loaded else None, first_token, per_token)


def _ratio(last: Reading, now: Reading, above: str, below: str) -> float | None:
    count = now[below] - last[below]
    return max(now[above] - last[above], 0) / count if count >= 1 else None
