"""The application builder's arguments: the command's flags, as they come from YAML or as strings."""

from collections.abc import Mapping

from pydantic import BaseModel, ConfigDict, ValidationError

from longstride.defaults import (
    DEFAULT_DISK_CACHE_SIZE,
    DEFAULT_MAX_QUEUE,
    DEFAULT_MODEL,
    DEFAULT_SEND_TIMEOUT,
)
from longstride.errors import OptionError
from longstride.loading.options import EngineOptions
from longstride.server.settings import Settings

_OF_THE_SERVER = {"model", "api_key", "cors_origin", "allowed_host", "max_queue", "page"}


class _Arguments(BaseModel):
    model_config = ConfigDict(extra="forbid")

    model: str = DEFAULT_MODEL
    api_key: str | None = None
    cors_origin: list[str] | str = []
    allowed_host: list[str] | str = []
    max_queue: int = DEFAULT_MAX_QUEUE
    page: bool = True
    revision: str | None = None
    lora: dict[str, str] | list[str] | str | None = None
    mmproj: str | None = "auto"
    weights: str = "auto"
    kv: str = "auto"
    threads: int = 1
    context: int | None = None
    cache_memory: int | str | None = None
    disk_cache: str | None = None
    disk_cache_size: int | str = DEFAULT_DISK_CACHE_SIZE
    drafters: list[str] | str = "auto"
    draft: str | None = "auto"
    max_draft: int | None = None
    chat_template: str | None = None


def read_arguments(arguments: Mapping[str, object]) -> tuple[str, EngineOptions, Settings]:
    try:
        given = _Arguments.model_validate(arguments)
    except ValidationError as error:
        fault = error.errors()[0]
        name = fault["loc"][0]
        if fault["type"] == "extra_forbidden":
            known = ", ".join(_Arguments.model_fields)
            raise OptionError(f"There is no argument '{name}'. The arguments are: {known}.") from None
        raise OptionError(f"The argument '{name}' is invalid. {fault['msg']}.") from None
    settings = Settings(
        api_key=given.api_key,
        cors_origins=_repeated(given.cors_origin),
        allowed_hosts=_repeated(given.allowed_host),
        max_queue=given.max_queue,
        page=given.page,
        # Serve's proxy has the socket, and Serve does the draining.
        host="",
        port=0,
        send_timeout=DEFAULT_SEND_TIMEOUT,
        drain_timeout=0,
    )
    return given.model, EngineOptions(**given.model_dump(exclude=_OF_THE_SERVER)), settings


def _repeated(values: list[str] | str) -> tuple[str, ...]:
    return (values,) if isinstance(values, str) else tuple(values)
