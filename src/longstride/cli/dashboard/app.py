"""The dashboard's screen, and the loop that feeds it."""

import asyncio
import signal
import time
from collections.abc import Iterator
from typing import ClassVar

from rich.text import Text
from textual.app import App
from textual.binding import Binding, BindingType
from textual.containers import Horizontal
from textual.widget import Widget
from textual.widgets import Static

from longstride.cli.dashboard.history import History
from longstride.cli.dashboard.panels import Chart, Drafters, Load, ModelTable, Panel, duration, plain
from longstride.cli.dashboard.source import Source, UnreadableError
from longstride.cli.terminal import clock


class Dashboard(App[None]):
    ENABLE_COMMAND_PALETTE = False
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("q,escape", "quit"),
        Binding("ctrl+c", f"end({signal.SIGINT:d})", priority=True),
    ]
    CSS = """
    Screen { overflow: hidden; text-wrap: nowrap; }
    Static { height: 1; padding: 0 1; text-wrap: nowrap; text-overflow: ellipsis; }
    Panel {
        width: 1fr; height: 100%; padding: 0 1; text-wrap: nowrap; text-overflow: clip;
        border: round $foreground 40%; border-title-color: $foreground; border-title-style: bold;
    }
    .stale Panel { text-opacity: 40%; border-title-color: $foreground 40%; }
    #speed { height: 7fr; color: $success; }
    #latency { height: 6fr; color: $text-primary; }
    #details { height: 9; }
    #keys { width: auto; text-style: dim; }
    #status { width: 1fr; }
    #footer { height: 1; }
    .stale #status { color: $text-error; text-style: bold; }
    """

    def __init__(self, source: Source, interval: float = 1) -> None:
        super().__init__()
        self._source, self._interval = source, interval
        self.history = History()

    def compose(self) -> Iterator[Widget]:
        history = self.history
        yield Static(plain(self._source.address), id="server")
        yield ModelTable(history, "models")
        yield Chart(history, "speed", "Tokens/s", lambda point: point.tokens_per_second, "{:.1f}".format)
        with Horizontal(id="latency"):
            yield Chart(history, "first", "First token", lambda point: point.first_token, duration)
            yield Chart(history, "each", "Each token", lambda point: point.per_token, duration)
        with Horizontal(id="details"):
            yield Load(history, "load")
            yield Drafters(history, "drafters")
        with Horizontal(id="footer"):
            yield Static("Connecting.", id="status")
            yield Static("q quits", id="keys")

    def on_mount(self) -> None:
        if not self.is_headless:  # or the terminal would be left in raw mode
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, self.action_end, signal.SIGTERM)
        self._show("Connecting.", stale=False)
        self.run_worker(self._watch())

    def action_end(self, number: int) -> None:
        self.exit(return_code=128 + number)

    async def _watch(self) -> None:
        async with self._source.connect() as client:
            while True:
                due = time.monotonic() + self._interval
                try:
                    reading = await self._source.read(client)
                except UnreadableError as error:
                    self.history.miss()
                    self._show(str(error), stale=True)
                else:
                    self.history.add(reading)
                    self._show(self._life() if reading.loaded else "The model is loading.", stale=False)
                await asyncio.sleep(due - time.monotonic())

    def _life(self) -> str:
        now = self.history.latest
        assert now
        restarts = f" Restarts seen: {self.history.restarts}." if self.history.restarts else ""
        replicas = f" Replicas: {now['replicas']:.0f}. Failovers: {now['failovers_total']:.0f}."
        return f"Up {clock(now['uptime_seconds'])}.{replicas if 'replicas' in now.samples else ''}{restarts}"

    def _show(self, status: str, *, stale: bool) -> None:
        if not self.is_running:  # a reading that came as the screen was taken down
            return
        self.set_class(stale, "stale")
        self.query_one("#status", Static).update(plain(status))
        if latest := self.history.latest:
            [first, *others] = latest.models
            name = f"{len(latest.models)} models" if others else first
            if not others and latest.status_of(first) != "loaded":
                name += f" ({latest.status_of(first)})"
            title = Text("  ").join([plain(self._source.address), plain(name, "bold")])
            self.query_one("#server", Static).update(title)
        for panel in self.query(Panel):
            panel.redraw()
