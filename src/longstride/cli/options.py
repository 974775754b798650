"""The arguments that several commands share."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any, TypeAlias

from typer import Argument, Option

Model = Annotated[str, Argument(help="A Hugging Face id or a folder.")]

EngineArguments: TypeAlias = dict[str, Any]  # keywords for LLM and EngineOptions


def _engine_options(
    *,
    weights: Annotated[
        str,
        Option(metavar="auto|q8|q4|bf16", help="The weight format. auto quantises a float checkpoint to q8."),
    ] = "auto",
    threads: Annotated[int | None, Option(metavar="N", help="[default: one for each usable core]")] = None,
    context: Annotated[
        int | None,
        Option(metavar="N", help="The most tokens in a prompt and its answer. [default: the model's]"),
    ] = None,
    cache_memory: Annotated[
        str | None,
        Option(
            metavar="SIZE",
            help="The most that the KV cache may grow to, as in 2GB. [default: from free memory]",
        ),
    ] = None,
    drafters: Annotated[
        str,
        Option(
            metavar="auto|none|NAME,...",
            help="The sources of guesses: lookup, prediction, recycle, grammar, mtp, model.",
        ),
    ] = "auto",
    draft: Annotated[
        str | None,
        Option(
            metavar="MODEL",
            help="To make guesses: a smaller model with the same vocabulary, or a Gemma 4 assistant.",
        ),
    ] = None,
    max_draft: Annotated[
        int | None, Option(metavar="N", help="A ceiling on one answer's guesses in a step. [default: 32]")
    ] = None,
) -> None:
    """Only its signature is used."""


def with_engine_options(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the engine's flags, which it receives together as `engine`."""
    own, shared = inspect.signature(command), inspect.signature(_engine_options).parameters

    @wraps(command)
    def gather(**arguments: Any) -> None:
        command(engine={name: arguments.pop(name) for name in shared}, **arguments)

    parameters = [*(p for p in own.parameters.values() if p.name != "engine"), *shared.values()]
    vars(gather)["__signature__"] = own.replace(parameters=parameters)
    gather.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return gather
