"""The arguments that several commands share."""

import inspect
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, TypeAlias

from typer import Argument, Option

from longstride.cli.files import read_schema, read_text
from longstride.defaults import DEFAULT_DISK_CACHE_SIZE
from longstride.errors import OptionError

MODEL_HELP = "A Hugging Face id, a folder, a GGUF file, repo:QUANT, or ollama:NAME."
Model = Annotated[str, Argument(help=MODEL_HELP)]
Revision = Annotated[
    str | None, Option(metavar="NAME", help="A branch, tag or commit of a model on the Hub. [default: main]")
]
Weights = Annotated[
    str, Option(metavar="auto|q8|q4|bf16", help="The weight format. auto quantises a float checkpoint to q8.")
]
Kv = Annotated[
    str, Option(metavar="auto|q8|f16", help="The KV cache's format. auto is f16 only with --weights bf16.")
]
Threads = Annotated[int | None, Option(metavar="N", help="[default: one for each usable core]")]
Images = Annotated[
    list[str] | None,
    Option("--image", metavar="FILE", help="A picture for the first message. May be repeated."),
]
ShowDrafts = Annotated[
    bool, Option("--show-drafts", help="Colour each token by the drafter that guessed it.")
]
ServersKey = Annotated[
    str | None, Option(metavar="KEY", envvar="LONGSTRIDE_API_KEY", help="The server's, if it has one.")
]
MaxTokens = Annotated[int | None, Option(metavar="N", help="[default: until the answer ends]")]
TopK = Annotated[int | None, Option(metavar="N", help="Pick among the N likeliest tokens.")]
TopP = Annotated[float | None, Option(metavar="P", help="Pick among the likeliest tokens that add up to P.")]
MinP = Annotated[
    float | None, Option(metavar="P", help="Drop tokens less than P times as likely as the best.")
]
Seed = Annotated[int | None, Option(metavar="N", help="The same seed gives the same answer.")]
Stop = Annotated[
    list[str] | None, Option(metavar="TEXT", help="End the answer before this text. May be repeated.")
]

EngineArguments: TypeAlias = dict[str, Any]  # keywords for LLM and EngineOptions
SamplingArguments: TypeAlias = dict[str, Any]  # keywords for SamplingParams: those given, with files read


def _engine_options(
    *,
    revision: Revision = None,
    lora: Annotated[
        list[str] | None,
        Option(
            metavar="[NAME=]PATH",
            help="A PEFT adapter's folder or id. A request picks it by NAME, as its model; "
            "without one it is always applied. May be repeated.",
        ),
    ] = None,
    mmproj: Annotated[
        str,
        Option(
            metavar="auto|none|FILE",
            help="A GGUF model's vision encoder. auto finds it beside the model. none turns pictures off.",
        ),
    ] = "auto",
    weights: Weights = "auto",
    kv: Kv = "auto",
    threads: Threads = None,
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
    disk_cache: Annotated[
        str | None,
        Option(metavar="DIR", help="Keep computed prefixes here, across restarts. It will hold prompts."),
    ] = None,
    disk_cache_size: Annotated[
        str, Option(metavar="SIZE", help="The most that the disk cache may hold.")
    ] = DEFAULT_DISK_CACHE_SIZE,
    drafters: Annotated[
        str,
        Option(
            metavar="auto|none|NAME,...",
            help="The sources of guesses: lookup, prediction, recycle, grammar, mtp, model.",
        ),
    ] = "auto",
    draft: Annotated[
        str,
        Option(
            metavar="auto|none|MODEL",
            help="To make guesses: a smaller model with the same vocabulary, a head from train-head, "
            "or a Gemma 4 assistant. auto finds one that suits the model.",
        ),
    ] = "auto",
    max_draft: Annotated[
        int | None, Option(metavar="N", help="A ceiling on one answer's guesses in a step. [default: 32]")
    ] = None,
    chat_template: Annotated[
        Path | None, Option(metavar="FILE", help="A Jinja chat template, in place of the model's own.")
    ] = None,
) -> None:
    """Declares the engine's flags. Only its signature is used."""


def _sampling_options(
    *,
    max_tokens: MaxTokens = None,
    temperature: Annotated[
        float | None, Option(metavar="T", help="0 is greedy. [default: the model's, or 0.8; in batch, 1]")
    ] = None,
    top_k: TopK = None,
    top_p: TopP = None,
    min_p: MinP = None,
    seed: Seed = None,
    stop: Stop = None,
    json_schema: Annotated[
        Path | None, Option(metavar="FILE", help="Answer in JSON under this schema.")
    ] = None,
    regex: Annotated[
        str | None, Option(metavar="PATTERN", help="Answer with a match of this regular expression.")
    ] = None,
    choice: Annotated[
        list[str] | None, Option(metavar="TEXT", help="Answer with one of these. Repeat it for each.")
    ] = None,
    grammar: Annotated[
        Path | None, Option(metavar="FILE", help="Answer in this Lark or GBNF grammar.")
    ] = None,
) -> None:
    """Declares the sampling and constraint flags. Only its signature is used."""


def _default_options(
    *,
    max_tokens: MaxTokens = None,
    temperature: Annotated[
        float | None, Option(metavar="T", help="0 is greedy. [default: the model's, or 1]")
    ] = None,
    top_k: TopK = None,
    top_p: TopP = None,
    min_p: MinP = None,
    repetition_penalty: Annotated[
        float | None, Option(metavar="X", help="Divides the logits of tokens that have been used. 1 is off.")
    ] = None,
    presence_penalty: Annotated[
        float | None, Option(metavar="X", help="Is taken from the logits of tokens already in the answer.")
    ] = None,
    frequency_penalty: Annotated[
        float | None, Option(metavar="X", help="Is taken from a token's logit for each use in the answer.")
    ] = None,
    seed: Seed = None,
    stop: Stop = None,
) -> None:
    """Declares the sampling flags that a server has as defaults. Only its signature is used."""


def with_default_options(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a server the sampling flags, which it receives together as `sampling`."""
    return _with_flags(command, _default_options, "sampling")


def with_engine_options(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the engine's flags, which it receives together as `engine`."""
    return _with_flags(command, _engine_options, "engine")


def with_sampling_options(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the sampling and constraint flags, which it receives together as `sampling`."""
    return _with_flags(command, _sampling_options, "sampling")


def applying_adapter(engine: EngineArguments) -> EngineArguments:
    """For a command whose requests name no model: its one adapter is applied, with a name or without."""
    from longstride.loading.options import EngineOptions

    sources = list(EngineOptions(lora=engine.get("lora")).adapter_sources().values())
    if len(sources) > 1:
        raise OptionError("This command applies one adapter. Give --lora once.")
    return engine | {"lora": sources}


def _given(flags: dict[str, Any]) -> dict[str, Any]:
    """Returns the flags that have a value, with each file's text in place of its path."""
    readers = {"json_schema": read_schema}
    return {
        name: readers.get(name, read_text)(value) if isinstance(value, Path) else value
        for name, value in flags.items()
        if value is not None
    }


def _with_flags(command: Callable[..., None], flags: Callable[..., None], group: str) -> Callable[..., None]:
    own, shared = inspect.signature(command), inspect.signature(flags).parameters

    @wraps(command)
    def gather(**arguments: Any) -> None:
        values = _given({name: arguments.pop(name) for name in shared})
        command(**{group: values}, **arguments)

    parameters = [*(p for p in own.parameters.values() if p.name != group), *shared.values()]
    vars(gather)["__signature__"] = own.replace(parameters=parameters)
    gather.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return gather
