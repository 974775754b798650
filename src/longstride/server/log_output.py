"""Writes the server's log to standard error."""

import logging
import queue
import threading
from collections.abc import Callable
from contextlib import suppress

from longstride.server.log import request_log

_BACKLOG = 10_000  # lines
_FLUSH_SECONDS = 1


def start_log(level: str) -> Callable[[], None]:
    """Sets the log up, and returns what flushes it at the end. Libraries log only warnings and errors."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Printable("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%dT%H:%M:%S%z"))
    number = logging.getLevelNamesMapping()[level.upper()]
    logging.basicConfig(handlers=[handler], level=max(number, logging.WARNING))
    logging.getLogger("longstride").setLevel(number)
    # Clients offer WebSockets or HTTP/2 unasked. uvicorn's advice to install a library would not help.
    logging.getLogger("uvicorn.error").addFilter(lambda line: line.funcName != "_unsupported_upgrade_warning")
    behind = _Behind(handler)
    request_log.addHandler(behind)
    request_log.propagate = False
    return behind.finish


class _Printable(logging.Formatter):
    """Spells out control characters, since a failure's traceback may quote a model's or a client's text."""

    def format(self, record: logging.LogRecord) -> str:
        return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in super().format(record))


class _Behind(logging.Handler):
    """Writes from a thread of its own, so that a paused terminal or an unread pipe stops no request."""

    def __init__(self, output: logging.Handler) -> None:
        super().__init__()
        self._output = output
        self._records: queue.Queue[logging.LogRecord | None] = queue.Queue(_BACKLOG)
        self._thread = threading.Thread(target=self._write, name="longstride-log", daemon=True)
        self._thread.start()

    def emit(self, record: logging.LogRecord | None) -> None:
        with suppress(queue.Full):
            self._records.put_nowait(record)

    def finish(self) -> None:
        self.emit(None)
        self._thread.join(_FLUSH_SECONDS)

    def _write(self) -> None:
        while record := self._records.get():
            self._output.handle(record)
