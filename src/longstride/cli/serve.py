"""`longstride serve`: the HTTP server."""

import math
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Annotated

from typer import Argument, Exit, Option

from longstride.cli import options
from longstride.defaults import DEFAULT_MAX_QUEUE, DEFAULT_MODEL, DEFAULT_SEND_TIMEOUT
from longstride.durations import parse_duration
from longstride.errors import OptionError


@options.with_engine_options
@options.with_default_options
def serve(
    engine: options.EngineArguments,
    sampling: options.SamplingArguments,
    models: Annotated[
        list[str] | None,
        Argument(
            metavar="[MODEL]...",
            help="Each a Hugging Face id, a folder, a GGUF file, repo:QUANT, or ollama:NAME. "
            f"[default: {DEFAULT_MODEL}]",
        ),
    ] = None,
    everything: Annotated[
        bool, Option("--all", help="Serve every model on this machine too: those of `longstride list`.")
    ] = False,
    alias: Annotated[
        list[str] | None, Option(metavar="NAME=MODEL", help="Serve MODEL as NAME too. May be repeated.")
    ] = None,
    memory: Annotated[
        str | None,
        Option(metavar="SIZE", help="For all loaded models and their caches. [default: what is free]"),
    ] = None,
    keep_alive: Annotated[
        str | None,
        Option(
            metavar="TIME",
            help="Unload a model that has been idle this long, as in 90s, 5m or 1h. [default: only for room]",
        ),
    ] = None,
    host: Annotated[str, Option(metavar="ADDRESS", help="0.0.0.0 opens it to other machines.")] = "127.0.0.1",
    port: Annotated[int, Option(metavar="N", help="0 picks a free one.")] = 8000,
    api_key: Annotated[
        str | None,
        Option(
            metavar="KEY",
            envvar="LONGSTRIDE_API_KEY",
            help="Required on every route but /health and the page.",
        ),
    ] = None,
    cors_origin: Annotated[
        list[str] | None, Option(metavar="ORIGIN", help="Lets this origin's pages call it. May be repeated.")
    ] = None,
    allowed_host: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Another name that it answers to, as behind a proxy. May be repeated."),
    ] = None,
    max_queue: Annotated[
        int, Option(metavar="N", help="With this many answers running or waiting, requests get a 429.")
    ] = DEFAULT_MAX_QUEUE,
    send_timeout: Annotated[
        float, Option(metavar="SECONDS", help="Drops a reply whose client reads nothing for this long.")
    ] = DEFAULT_SEND_TIMEOUT,
    drain_timeout: Annotated[
        float, Option(metavar="SECONDS", help="How long answers in progress get after SIGTERM.")
    ] = 25,
    page: Annotated[bool, Option(help="Serve a chat page at /.")] = True,
    log_level: Annotated[
        str,
        Option(metavar="debug|info|warning|error", help="info logs each request, and warning only refusals."),
    ] = "info",
    replicas: Annotated[
        int | None,
        Option(metavar="N", help="Run N engines on Ray Serve, with --threads each. Needs the ray extra."),
    ] = None,
    ray_address: Annotated[
        str | None,
        Option(
            metavar="ADDRESS", help="The Ray cluster for them: HOST:PORT or auto. [default: a private one]"
        ),
    ] = None,
) -> None:
    """Serve models to OpenAI, Anthropic and Ollama clients.

    The sampling flags fill in what a request leaves out, and go before the model's own settings.
    """
    from longstride import machine
    from longstride.cluster.loading import replicas_loader
    from longstride.loading.options import EngineOptions
    from longstride.sampling import SamplingParams
    from longstride.server import process
    from longstride.server.settings import Settings
    from longstride.session.models import Models

    engine_options = EngineOptions(**engine)
    settings = Settings(
        host=host,
        port=port,
        api_key=api_key,
        cors_origins=tuple(cors_origin or ()),
        allowed_hosts=tuple(allowed_host or ()),
        max_queue=max_queue,
        send_timeout=send_timeout,
        drain_timeout=drain_timeout,
        sampling=SamplingParams(**sampling),
        log_level=log_level.lower(),
        page=page,
    )
    aliases = _read_aliases(alias or [])
    aliased = [model for model in aliases.values() if model not in engine_options.adapter_sources()]
    named = list(dict.fromkeys([*(models or ()), *aliased])) or ([] if everything else [DEFAULT_MODEL])
    budget = None if memory is None else machine.parse_size(memory)
    if budget is not None and budget > (total := machine.total_memory()):
        raise OptionError(f"--memory is more than this machine's {machine.format_size(total)}.")
    if taken := next((name for name in aliases if name in named), None):
        raise OptionError(f"The alias {taken} is already the name of a model.")
    idle_seconds = math.inf if keep_alive is None else _read_seconds(keep_alive)
    is_several = everything or len(named) > 1
    if is_several and engine_options.revision is not None:
        raise OptionError("--revision is for one model. For several, give the folders of their snapshots.")
    if replicas is None and ray_address is not None:
        raise OptionError("--ray-address needs --replicas.")
    if replicas is not None and (is_several or alias or memory or keep_alive):
        raise OptionError(
            "--replicas serves one model that stays loaded, so it takes no second model, --all, --alias, "
            "--memory or --keep-alive. Start a server for each model."
        )
    found = _local_names() if everything else []

    @contextmanager
    def load(_: str) -> Iterator[Models]:
        with closing(Models(engine_options, memory=budget, keep_alive=idle_seconds)) as served:
            served.open(named, found, aliases)
            if engine_options.chat_template and sum("chat" in m.card.capabilities for m in served.served) > 1:
                raise OptionError("--chat-template is for one chat model. Serve the others on another port.")
            yield served

    try:
        loader = (
            load if replicas is None else replicas_loader(named[0], engine_options, replicas, ray_address)
        )
        process.serve(list(dict.fromkeys(named + found)), settings, loader)
    except KeyboardInterrupt:  # it has shut down in order, which a supervisor learns from an exit code
        raise Exit(130) from None


def _local_names() -> list[str]:
    from longstride.loading.local import local_models

    return [model.name for model in local_models()]


def _read_aliases(given: list[str]) -> dict[str, str]:
    aliases: dict[str, str] = {}
    for text in given:
        name, _, model = text.partition("=")
        if not (name and model):
            raise OptionError(f"--alias must be NAME=MODEL, not {text!r}.")
        if aliases.setdefault(name, model) != model:
            raise OptionError(f"The alias {name} is given to both {aliases[name]} and {model}.")
    return aliases


def _read_seconds(text: str) -> float:
    try:
        return parse_duration(text)
    except ValueError:
        raise OptionError(f"--keep-alive must be a time such as 90s, 5m or 1h, not {text!r}.") from None
