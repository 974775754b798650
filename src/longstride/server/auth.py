"""Requires the API key on every route but /health. The page is served before it."""

import hmac
from hashlib import sha256

from starlette.types import ASGIApp, Receive, Scope, Send

from longstride.protocols.errors import ApiError
from longstride.server.exchange import error_response


class RequireKey:
    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app = app
        self._digest = sha256(key.encode()).digest()  # digests, so that timing hides the key's length too

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or scope["path"] == "/health" or self._allows(scope["headers"]):
            await self._app(scope, receive, send)
            return
        message = (
            "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'."
        )
        error = ApiError(message, 401, code="invalid_api_key")
        await error_response(scope["path"], error)(scope, receive, send)

    def _allows(self, headers: list[tuple[bytes, bytes]]) -> bool:
        offers = [value for name, value in headers if name == b"x-api-key"]
        offers += [
            v[7:].strip() for name, v in headers if name == b"authorization" and v[:7].lower() == b"bearer "
        ]
        return any(hmac.compare_digest(sha256(offer).digest(), self._digest) for offer in offers)
