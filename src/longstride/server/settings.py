"""The server's options, apart from the engine's."""

from dataclasses import dataclass, field

from longstride.errors import OptionError


@dataclass(frozen=True, kw_only=True)
class Settings:
    host: str
    port: int
    api_key: str | None = field(repr=False)
    cors_origins: tuple[str, ...]
    max_queue: int  # answers, running or waiting
    send_timeout: float  # seconds for which a stream's client may read nothing
    drain_timeout: float  # seconds that answers in progress get after SIGTERM

    def __post_init__(self) -> None:
        key = self.api_key
        if key is not None and not (key and key.isascii() and key.isprintable() and key == key.strip()):
            raise OptionError("The API key must be printable ASCII, not empty, with no space at either end.")
        for name, value, low, high in (
            ("--port", self.port, 0, 65535),
            ("--max-queue", self.max_queue, 1, 1 << 20),
            ("--send-timeout", self.send_timeout, 0.1, 86400),
            ("--drain-timeout", self.drain_timeout, 0, 86400),
        ):
            if not low <= value <= high:
                raise OptionError(f"{name} must be from {low} to {high}, not {value}.")
