"""The server's options, apart from the engine's."""

import re
from dataclasses import dataclass, field

from longstride.errors import OptionError
from longstride.sampling import SamplingParams

_HOST = re.compile(r"(?:\[([\da-f:.]+)\]|([\w.-]+?|\*)\.?)(?::(\d{1,5}))?", re.ASCII)


@dataclass(frozen=True, kw_only=True)
class Settings:
    host: str
    port: int
    api_key: str | None = field(repr=False)
    cors_origins: tuple[str, ...]
    allowed_hosts: tuple[str, ...]
    max_queue: int  # answers, running or waiting
    send_timeout: float  # seconds for which a reply's client may read nothing
    drain_timeout: float  # seconds that answers in progress get after SIGTERM
    sampling: SamplingParams = field(default_factory=SamplingParams)  # for what a request leaves unset
    log_level: str = "info"
    page: bool = True

    def __post_init__(self) -> None:
        key = self.api_key
        if key is not None and not (key and key.isascii() and key.isprintable() and key == key.strip()):
            raise OptionError("The API key must be printable ASCII, not empty, with no space at either end.")
        if self.log_level not in ("debug", "info", "warning", "error"):
            raise OptionError(f"--log-level must be debug, info, warning or error, not {self.log_level!r}.")
        for host in self.allowed_hosts:
            if not split_host(host)[0]:
                raise OptionError(
                    f"--allowed-host must be a name such as llm.example.com, or *, not {host!r}."
                )
        for name, value, low, high in (
            ("--port", self.port, 0, 65535),
            ("--max-queue", self.max_queue, 1, 1 << 20),
            ("--send-timeout", self.send_timeout, 0.1, 86400),
            ("--drain-timeout", self.drain_timeout, 0, 86400),
        ):
            if not low <= value <= high:
                raise OptionError(f"{name} must be from {low} to {high}, not {value}.")


def split_host(host: str) -> tuple[str, int | None]:
    """The name and the port in a Host header. The name is empty if it cannot be read."""
    if found := _HOST.fullmatch(host.lower()):
        return found[1] or found[2], int(found[3]) if found[3] else None
    return "", None
