"""The dashboard's boxes. A server's text enters them only through `plain`, never as markup."""

from collections.abc import Callable, Sequence

from rich.text import Text
from textual.widget import Widget

from longstride.cli.dashboard.history import History, Point
from longstride.cli.terminal import DRAFTER_COLOURS, printable
from longstride.machine import format_size

_EIGHTHS = " ▁▂▃▄▅▆▇█"
_NOTHING = "-"
_STATUS_STYLES = {"loading": "bold", "loaded": "", "unloaded": "dim"}  # in the order that they are listed
_MAX_MODEL_ROWS = 6


def plain(text: str, style: str = "") -> Text:
    return Text(" ".join(printable(text).split()), style)


def duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1e3:.{1 if seconds < 0.01 else 0}f} ms"
    return f"{seconds:.1f} s"


def columns(values: Sequence[float | None], height: int) -> list[str]:
    """Draws a bar chart from zero. Textual's sparkline starts at the least value, and has no gaps."""
    peak = max(filter(None, values), default=1)
    levels = [0 if value is None else max(1, round(value / peak * 8 * height)) for value in values]
    return [
        "".join(_EIGHTHS[min(max(level - 8 * line, 0), 8)] for level in levels)
        for line in reversed(range(height))
    ]


class Panel(Widget):
    def __init__(self, history: History, id: str) -> None:
        super().__init__(id=id)
        self.history = history

    def heading(self) -> str:
        raise NotImplementedError

    def redraw(self) -> None:
        self.border_title = Text(self.heading())
        self.refresh()


class Chart(Panel):
    """A bar chart with a column for each reading, the newest on the right."""

    def __init__(
        self,
        history: History,
        id: str,
        title: str,
        value: Callable[[Point], float | None],
        spell: Callable[[float], str],
    ) -> None:
        super().__init__(history, id)
        self._title, self._value, self._spell = title, value, spell

    def _values(self) -> list[float | None]:
        width = self.size.width
        values = [None] * width + [self._value(point) for point in self.history.points]
        return values[len(values) - width :]

    def heading(self) -> str:
        known = [value for value in self._values() if value is not None]
        if not known:
            return self._title
        return f"{self._title} {self._spell(known[-1])}, peak {self._spell(max(known))}"

    def render(self) -> Text:
        return Text("\n".join(columns(self._values(), self.size.height)))


class Load(Panel):
    def heading(self) -> str:
        return "Requests and cache"

    def render(self) -> Text:
        now = self.history.latest
        if now is None or not now.loaded:
            return Text()
        statuses = now.by("requests_total", "status")
        failed = sum(count for status, count in statuses.items() if status not in ("200", "499"))
        pages = now.by("cache_pages", "state")
        used, cached = (pages.get(state, 0) / max(now["cache_pages"], 1) for state in ("used", "cached"))
        hits = self.history.recent_ratio("cached_prompt_tokens_total", "prompt_tokens_total")
        prefill, read = now["prefill_tokens"], now.by("prefill_tokens", "state").get("read", 0)
        rows: dict[str, str | Text] = {
            "active": f"{now['sequences_running']:.0f}"
            + (f", prefill {_percent(read / prefill)} of {prefill:,.0f}" if prefill else ""),
            "queued": f"{now['sequences_waiting']:.0f} ({now['queue_length']:.0f} of "
            f"{now['queue_limit']:.0f} places)",
            "ended": f"{now['requests_total']:.0f} ({failed:.0f} failed)",
            "preempted": f"{now['preemptions_total']:.0f}",
            "cache": _bar(self.size.width - 10, (used, "bold"), (cached, "dim")),
            "": f"{_percent(used)} in use, {_percent(cached)} kept",
            "hits": _NOTHING if hits is None else f"{_percent(hits)} of prompt tokens",
        }
        return Text("\n").join(Text.assemble((f"{name:<10}", "dim"), value) for name, value in rows.items())


class Drafters(Panel):
    def heading(self) -> str:
        total = self.history.recent_ratio("generated_tokens_total", "decode_steps_total")
        return "Tokens per step" + ("" if total is None else f" {total:.2f}") + ", last minute"

    def render(self) -> Text:
        now, shares = self.history.latest, self.history.drafters()
        if not shares:
            is_off = now and now.loaded and "loaded" in map(now.status_of, now.models)
            return Text("Speculation is off." if is_off else "", "dim")
        most, room = max(1.0, *(share.tokens_per_step for share in shares.values())), self.size.width - 24
        lines = [Text(f"{'drafter':<11}{'':<{max(room, 0)}}{'adds':>7}{'right':>6}", "dim")]
        for name, share in shares.items():
            colour = f"color({DRAFTER_COLOURS[name]})" if name in DRAFTER_COLOURS else ""
            label = plain(name, colour)
            label.truncate(10, pad=True)
            right = _NOTHING if share.right is None else _percent(share.right)
            bar = _bar(room, (share.tokens_per_step / most, colour))
            if share.idle and room > 0:
                reason = share.idle.replace("_", " ")
                bar = plain(f"idle: {reason}" if len(reason) + 6 <= room else reason, "dim")
                bar.truncate(room, pad=True)
            lines.append(Text.assemble(label, " ", bar, f"{share.tokens_per_step:>+7.2f}{right:>6}"))
        return Text("\n").join(lines)


class ModelTable(Panel):
    """A row for each model, those in memory first. It is shown only where there are several."""

    def redraw(self) -> None:
        count = len(self.history.latest.models) if self.history.latest else 0
        self.display = count > 1
        self.styles.height = min(count, _MAX_MODEL_ROWS) + 3  # with the border and the column names
        super().redraw()

    def heading(self) -> str:
        now = self.history.latest
        if now is None or not now.loaded:
            return "Models"
        loaded = [now.status_of(model) for model in now.models].count("loaded")
        used, budget = (format_size(int(now[name])) for name in ("model_memory_bytes", "memory_budget_bytes"))
        return f"Models: {loaded} of {len(now.models)} loaded, in {used} of {budget}"

    def render(self) -> Text:
        now = self.history.latest
        if now is None or not now.loaded:
            return Text()
        rates, order = self.history.tokens_per_second(), list(_STATUS_STYLES)
        memory, active, requests = (
            now.by(f"model_{name}", "model") for name in ("memory_bytes", "active_requests", "requests_total")
        )
        statuses = {model: now.status_of(model) for model in now.models}
        ranked = [model for status in order for model in statuses if statuses[model] == status]
        lines = [self._row("model", ("status", "memory", "active", "requests", "tokens/s"), "dim")]
        for model in ranked[:_MAX_MODEL_ROWS]:
            size = format_size(int(memory[model])) if memory.get(model) else _NOTHING
            counts = (f"{count.get(model, 0):.0f}" for count in (active, requests))
            cells = (statuses[model], size, *counts, f"{rates.get(model, 0):.1f}")
            lines.append(self._row(model, cells, _STATUS_STYLES[statuses[model]]))
        return Text("\n").join(lines)

    def _row(self, model: str, cells: Sequence[str], style: str) -> Text:
        """A name that is too long loses its start, since names differ at their ends."""
        rest = "".join(f"{cell:>{width}}" for cell, width in zip(cells, (9, 10, 7, 9, 9), strict=True))
        name, room = plain(model).plain, max(self.size.width - len(rest), 2)
        label = Text(name if len(name) <= room else f"…{name[1 - room :]}", style)
        label.truncate(room, pad=True)
        return label.append(rest)


def _percent(share: float) -> str:
    return "<1%" if 0 < share < 0.01 else f"{share:.0%}"


def _bar(width: int, *parts: tuple[float, str]) -> Text:
    """Draws shares of a whole, each in its style. One that is not zero is always seen."""
    bar = Text()
    for share, style in parts:
        bar.append("■" * min(max(round(share * width), share > 0), width - len(bar)), style)
    return bar.append("·" * (width - len(bar)), "dim")
