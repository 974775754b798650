"""The server's life: bind, load, serve, drain.

HTTP runs on a thread of its own. It answers while the model loads, and leaves signals to the main thread.
"""

import gc
import json
import os
import shlex
import signal
import socket
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack

import uvicorn

from longstride.errors import LongstrideError
from longstride.protocols import limits
from longstride.server.app import make_app
from longstride.server.connections import SweepingServer
from longstride.server.log_output import start_log
from longstride.server.origins import is_loopback
from longstride.server.service import Service
from longstride.server.settings import Settings
from longstride.session.models import Models

_BACKLOG = 2048
_LAST_WORDS_SECONDS = 2  # for the errors of answers that were cut off to reach their clients
SWITCH_SECONDS = 0.0005  # how long the engine may wait for the GIL while a long prompt is templated
_OPEN_WARNING = (
    "Warning: this server is open to the network with no key. Anyone who can reach it can use it, and can "
    "test guesses at others' prompts. Set --api-key or LONGSTRIDE_API_KEY."
)


class _Terminated(BaseException):
    """SIGTERM, as KeyboardInterrupt is SIGINT."""


def serve(
    names: Sequence[str], settings: Settings, load: Callable[[str], AbstractContextManager[Models]]
) -> None:
    """Returns after SIGTERM and the drain. Ctrl-C, or a second SIGTERM, does not wait for answers.

    `load` is given the server's address. Leaving its context fails the answers in progress with a 503.
    """
    listener = _bind(settings.host, settings.port)
    address = _address(*listener.getsockname()[:2])
    flush_log = start_log(settings.log_level)
    sys.setswitchinterval(SWITCH_SECONDS)
    service = Service(names, settings)
    http = _HttpThread(service, listener)
    loaded = ExitStack()
    try:
        try:
            signal.signal(signal.SIGTERM, _terminate)
            doing = f"Loading {names[0]}" if len(names) == 1 else f"Checking {len(names)} models"
            _say(f"Listening on http://{address}. {doing}.")
            if settings.api_key is None and not is_loopback(listener.getsockname()[0]):
                _say(_OPEN_WARNING)
            models = loaded.enter_context(load(address))
            if len(names) > 1:
                gc.collect()  # what checked them must not be frozen
            gc.freeze()  # or each full collection would walk the libraries' objects, holding the GIL
            service.models = models  # only now, or a request could load a model that is then frozen
            if len(models.names) > 1:
                _say(models.listing())
            _say(f"Ready.{_example(listener, models, settings)}")
            while not http.stopped.wait(1):  # in spells, in case another thread was handed the signal
                pass
            raise LongstrideError("The HTTP server stopped unexpectedly.")
        except _Terminated:
            _say(f"Stopping. Answers in progress have {settings.drain_timeout:g} s to finish.")
            http.stop(settings.drain_timeout)
    except _Terminated:
        pass
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        loaded.close()
        http.stop(_LAST_WORDS_SECONDS)
        service.workers.close()
        flush_log()


class _HttpThread:
    def __init__(self, service: Service, listener: socket.socket) -> None:
        self.stopped = threading.Event()
        config = uvicorn.Config(
            make_app(service),
            lifespan="off",
            # Ray installs uvloop and httptools, which uvicorn would otherwise prefer.
            loop="asyncio",
            http="h11",
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            backlog=_BACKLOG,
            timeout_keep_alive=limits.IDLE_SECONDS,
        )
        self._server = SweepingServer(config)
        threading.Thread(target=self._run, args=(listener,), name="longstride-http", daemon=True).start()

    def stop(self, seconds: float) -> None:
        """Closes the port, and waits at most this long for replies in progress."""
        self._server.should_exit = True
        self.stopped.wait(seconds)

    def _run(self, listener: socket.socket) -> None:
        try:
            self._server.run([listener])
        finally:
            self.stopped.set()


def _bind(host: str, port: int) -> socket.socket:
    try:
        # IPv4 first: most clients of "localhost" reach it, and some reach nothing else.
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM), key=lambda a: a[0])
        listener = socket.create_server(address[:2], family=family, backlog=_BACKLOG)
    except (socket.gaierror, UnicodeError) as error:
        raise LongstrideError(f"Cannot listen on '{host}': no such host.") from error
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else str(error)
        raise LongstrideError(
            f"Cannot listen on {_address(host, port)}: {cause}. Choose another --port or --host."
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


def _address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _example(listener: socket.socket, models: Models, settings: Settings) -> str:
    """Returns an invitation with a request to paste, if any model writes text."""
    model = next((model for model in models.served if "completion" in model.card.capabilities), None)
    if model is None:
        return ""
    named = {"model": model.name} if len(models.served) > 1 else {}
    host, port = listener.getsockname()[:2]
    address = _address({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port)
    question = "Why is the sky blue?"
    route, prompt = (
        ("chat/completions", {"messages": [{"role": "user", "content": question}]})
        if "chat" in model.card.capabilities
        else ("completions", {"prompt": question})
    )
    lines = [f"  curl {shlex.quote(f'http://{address}/v1/{route}')}", "-H 'Content-Type: application/json'"]
    if settings.api_key is not None:
        lines.append('-H "Authorization: Bearer $LONGSTRIDE_API_KEY"')
    lines.append(f"-d {shlex.quote(json.dumps({**named, **prompt, 'max_tokens': 100}))}")
    has_page = settings.page and any("chat" in each.card.capabilities for each in models.served)
    invitation = f" Chat at http://{address}/, or try:" if has_page else " Try:"
    return f"{invitation}\n\n" + " \\\n    ".join(lines) + "\n"


def _terminate(*_: object) -> None:
    raise _Terminated


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
