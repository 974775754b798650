"""A running server's address and key, as a person gives them to a command."""

import re

import httpx2

from longstride.errors import OptionError

NOT_OURS = "This is not a Longstride server"
BROKEN = "The connection broke, or it does not speak HTTP."


class Address:
    """Clients made for it must not trust the environment, so that the key goes through no proxy."""

    def __init__(self, url: str, api_key: str | None = None) -> None:
        """Takes the server's `url`, which may lack its scheme, or be the one that a client is given."""
        try:
            given = httpx2.URL(url.strip() if "://" in url else f"http://{url.strip()}")
            is_host = re.fullmatch(r"[\w.-]+|.*:.*", given.host)
            valid = given.scheme in ("http", "https") and is_host and 0 <= (given.port or 0) < 1 << 16
        except (httpx2.InvalidURL, UnicodeError):
            valid = False
        if not valid:
            raise OptionError(f"{url!r} is not a server's address. Write it as in http://127.0.0.1:8000.")
        if api_key and not (api_key.isascii() and api_key.isprintable() and api_key == api_key.strip()):
            raise OptionError("The API key must be printable ASCII, with no space at either end.")
        self._given = given
        self._prefix = given.path.rstrip("/").removesuffix("/metrics").removesuffix("/v1")
        self._api_key = api_key
        self.headers = {"Accept-Encoding": "identity"} | ({"x-api-key": api_key} if api_key else {})

    def __str__(self) -> str:
        return f"{self._given.scheme}://{self._given.netloc.decode()}{self._prefix}"  # with no password

    def url_of(self, route: str) -> httpx2.URL:
        return self._given.copy_with(path=self._prefix + route)

    @property
    def key_problem(self) -> str:
        """Explains a 401."""
        if self._api_key:
            return "The server refused this API key."
        return "The server wants an API key: set LONGSTRIDE_API_KEY or --api-key."


def connect_problem(error: BaseException) -> str:
    """Returns the system's own words for a failure to connect, from under the client's layers."""
    while inner := (
        error.exceptions[0] if isinstance(error, BaseExceptionGroup) else error.__cause__ or error.__context__
    ):
        error = inner
    if isinstance(error, ConnectionRefusedError):
        return "no server is listening there"
    return str(getattr(error, "strerror", None) or error)
