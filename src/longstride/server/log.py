"""The request log: one line for each request, with nothing of its prompt or its answer.

The middleware gives each request an `Entry`, which the code that serves it fills in through `current`.
"""

import json
import logging
import re
import time
from contextvars import ContextVar
from dataclasses import dataclass, field

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from longstride.protocols.errors import ApiError
from longstride.session.events import Piece

HUNG_UP = 499  # nginx's status for a client that has gone. It is never sent

request_log = logging.getLogger("longstride.requests")

_POLLED = ("/health", "/metrics")
_MAX_CHARACTERS = 300
_QUOTE = r"""(?:["{}]|(?<!\w)'|'(?!s\b))"""  # or a brace, but not the apostrophe of "the model's"
_COLON = r":\s"  # not those of a name such as ollama:llama3.2:1b


@dataclass
class Entry:
    began: float = field(default_factory=time.perf_counter)
    model: str | None = None
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    tokens: int | None = None
    first_token: float | None = None  # in seconds since it began
    error: ApiError | None = None

    def count(self, pieces: list[Piece]) -> None:
        """Counts tokens as they come, so that a request that is cut off has them too."""
        for piece in pieces:
            self.tokens = (self.tokens or 0) + len(piece.token_ids)
            if piece.index == 0:
                self.cached_tokens = piece.cached_tokens
        if self.first_token is None and self.tokens:
            self.first_token = time.perf_counter() - self.began

    def line(self, method: str, route: str, status: int) -> str:
        """Writes it as logfmt, which people and log collectors both read."""
        fields = {
            "method": method,
            "route": route,
            "status": status,
            "model": self.model,
            "prompt_tokens": self.prompt_tokens,
            "cached_tokens": self.cached_tokens,
            "tokens": self.tokens,
            "first_token": None if self.first_token is None else f"{self.first_token:.3f}s",
            "total": f"{time.perf_counter() - self.began:.3f}s",
            "code": self.error and self.error.code,
            "cause": self.error and cause_of(self.error),
        }
        return " ".join(f"{name}={_value(str(value))}" for name, value in fields.items() if value is not None)


_entry: ContextVar[Entry] = ContextVar("entry")


def current() -> Entry:
    """Returns the entry of the request that this task serves."""
    return _entry.get(None) or Entry()


class LogRequests:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        entry, sent, status = Entry(), 0, HUNG_UP

        async def watched(message: Message) -> None:
            nonlocal sent, status
            sent = message.get("status", sent)
            if message["type"] == "http.response.body" and not message.get("more_body"):
                status = entry.error.status if entry.error else sent  # a stream fails after its 200
            await send(message)

        token = _entry.set(entry)
        try:
            await self._app(scope, receive, watched)
        finally:
            _entry.reset(token)
            if request_log.isEnabledFor(level := _level(scope["path"], status)):
                request_log.log(level, "%s", entry.line(scope["method"], scope["path"], status))


def cause_of(error: ApiError) -> str:
    """Returns an error's message, less whatever it repeats of the request's body.

    A message gives a client's value in quotes or braces, and what a template or a parser said after a colon.
    """
    if not error.may_quote:
        return str(error)
    text = str(error).removeprefix(error.place)
    if re.search(_COLON, text):
        return error.place + re.split(f"{_COLON}|{_QUOTE}", text)[0].rstrip() + " (rest omitted)"
    return error.place + re.sub(f"""{_QUOTE}.*["'{{}}]""", "(omitted)", text, flags=re.DOTALL)


def _level(route: str, status: int) -> int:
    if route in _POLLED and status in (200, 503):
        return logging.DEBUG
    if route.startswith("/page/") and status in (200, 304):  # one visit asks for over twenty files
        return logging.DEBUG
    if status == 500:
        return logging.ERROR
    return logging.INFO if status < 400 or status == HUNG_UP else logging.WARNING


def _value(text: str) -> str:
    """Quotes a value unless it is one plain word. Only printable ASCII comes out."""
    if len(text) > _MAX_CHARACTERS:
        text = text[:_MAX_CHARACTERS] + "..."
    return text if re.fullmatch(r"[\w./:@+-]+", text, re.ASCII) else json.dumps(text)
