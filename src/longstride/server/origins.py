"""Keeps web pages away from the server.

Any page can have a browser POST to any address, and that request carries the page's `Origin`. A page can also
point its own name at 127.0.0.1 (DNS rebinding), which makes the origins match but leaves that name in `Host`.
"""

from ipaddress import ip_address

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from longstride.protocols.errors import ApiError
from longstride.server.exchange import error_response
from longstride.server.settings import Settings, split_host

_DEFAULT_PORTS = {"http": 80, "https": 443}
_SHOWN_CHARACTERS = 200


class RefuseForeignPages:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._origins = settings.cors_origins
        self._names = {split_host(host)[0] for host in settings.allowed_hosts}
        self._own_name = settings.host.lower()
        # A page has no key, and a server on every interface goes by names that we cannot know.
        self._checks_host = settings.api_key is None and not _is_every_interface(settings.host)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and (error := self._refusal(scope)):
            await error_response(scope["path"], error)(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _refusal(self, scope: Scope) -> ApiError | None:
        headers = Headers(scope=scope)
        host = headers.get("host", "")
        # The address that the connection came in on is known even where Ray Serve's proxy has the socket.
        local_address, _ = scope.get("server") or ("", None)
        if host and self._checks_host and is_loopback(local_address) and not self._allows_host(host):
            message = (
                f"This server has no key, so it does not answer to the host {host[:_SHOWN_CHARACTERS]!r}. "
                "If that is your proxy's name for it, give the name to --allowed-host."
            )
            return ApiError(message, 403, code="host_not_allowed")
        for origin in headers.getlist("origin"):
            if not (origin in self._origins or "*" in self._origins or self._is_own(origin, host)):
                message = (
                    f"Pages from the origin {origin[:_SHOWN_CHARACTERS]!r} may not call this server. "
                    "To let them, give the origin to --cors-origin."
                )
                return ApiError(message, 403, code="origin_not_allowed")
        return None

    def _allows_host(self, host: str) -> bool:
        name, _ = split_host(host)
        is_local = is_loopback(name) or _is_every_interface(name) or name.endswith(".localhost")
        return is_local or name == self._own_name or not self._names.isdisjoint((name, "*"))

    def _is_own(self, origin: str, host: str) -> bool:
        """The scheme is not compared, since a proxy may have taken TLS off."""
        scheme, _, authority = origin.partition("://")
        (name, port), (own_name, own_port) = split_host(authority), split_host(host)
        if not name or (default := _DEFAULT_PORTS.get(scheme)) is None:
            return False
        if port is None and name in self._names - {"*"}:  # a proxy may have rewritten Host
            return True
        is_same = name == own_name or (is_loopback(name) and is_loopback(own_name))
        return is_same and (port or default) == (own_port or default)


def is_loopback(name: str) -> bool:
    try:
        return ip_address(name.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return name == "localhost"


def _is_every_interface(name: str) -> bool:
    return name in ("0.0.0.0", "::")
