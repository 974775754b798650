"""`longstride serve`: the HTTP server."""

from contextlib import closing
from typing import Annotated

from typer import Exit, Option

from longstride.cli import options
from longstride.defaults import DEFAULT_MAX_QUEUE, DEFAULT_MODEL, DEFAULT_SEND_TIMEOUT
from longstride.errors import OptionError


@options.with_engine_options
def serve(
    engine: options.EngineArguments,
    model: options.Model = DEFAULT_MODEL,
    host: Annotated[str, Option(metavar="ADDRESS", help="0.0.0.0 opens it to other machines.")] = "127.0.0.1",
    port: Annotated[int, Option(metavar="N", help="0 picks a free one.")] = 8000,
    api_key: Annotated[
        str | None,
        Option(metavar="KEY", envvar="LONGSTRIDE_API_KEY", help="Required of every request but /health."),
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
    """Serve a model to OpenAI and Anthropic clients."""
    from longstride.cluster.loading import replicas_loader
    from longstride.loading.options import EngineOptions
    from longstride.server import process
    from longstride.server.settings import Settings
    from longstride.session.session import Session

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
    )
    if replicas is None and ray_address is not None:
        raise OptionError("--ray-address needs --replicas.")
    try:
        if replicas is None:
            process.serve(model, settings, lambda _: closing(Session(model, engine_options)))
        else:
            process.serve(model, settings, replicas_loader(model, engine_options, replicas, ray_address))
    except KeyboardInterrupt:  # it has shut down in order, which a supervisor learns from an exit code
        raise Exit(130) from None
