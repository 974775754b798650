"""Serves the chat page: the files in `static/`, which hold no secret and so need no key."""

import re
from base64 import b64encode
from hashlib import sha256
from pathlib import Path

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

_FOLDER = Path(__file__).parent / "static"
# A system's own table of types may call a module plain text, and a browser would then refuse to run it.
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".txt": "text/plain"}


class WithPage:
    """Answers a GET of `/` or of a file under `/page/`, and passes on all else."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._files = {
            f"/page/{file.relative_to(_FOLDER)}": (file.read_bytes(), _TYPES[file.suffix])
            for file in _FOLDER.rglob("*")
            if file.suffix in _TYPES
        }
        # The path is empty when it was nothing but a route prefix.
        self._files["/"] = self._files[""] = index = self._files.pop("/page/index.html")
        self._headers = {
            "Content-Security-Policy": _policy(index[0]),
            "X-Content-Type-Options": "nosniff",
            "X-DNS-Prefetch-Control": "off",
            "Referrer-Policy": "same-origin",
            "Cache-Control": "no-cache",  # each load asks by ETag, so an upgrade never mixes old and new
            "ETag": f'"{sha256(repr(sorted(self._files.items())).encode()).hexdigest()[:16]}"',
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope.get("method") in ("GET", "HEAD") and scope["path"] in self._files and not _is_probe(scope):
            content, kind = self._files[scope["path"]]
            if self._headers["ETag"] in Headers(scope=scope).get("if-none-match", ""):
                app = Response(None, 304, self._headers)
            else:
                app = Response(content, 200, self._headers, kind)
        await app(scope, receive, send)


def _is_probe(scope: Scope) -> bool:
    """Whether an app asks for `/` as data, as Ollama's do to find their server."""
    accept = Headers(scope=scope).get("accept", "")
    return scope["path"] == "/" and bool(re.match("application/json|text/plain", accept))


def _policy(index: bytes) -> str:
    """Lets the page run its own files and call its own server. Only the sanitiser may make markup."""
    [inline_script] = re.findall(rb"<script>(.*?)</script>", index, re.DOTALL)
    digest = b64encode(sha256(inline_script).digest()).decode()
    return (
        f"default-src 'none'; script-src 'self' 'sha256-{digest}'; "
        "style-src 'self'; connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types dompurify"
    )
