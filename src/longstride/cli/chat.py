"""`longstride chat`: a conversation, typed or piped."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Option

from longstride.cli import options
from longstride.cli.conversation import Conversation
from longstride.cli.files import read_lines
from longstride.cli.pictures import read_picture
from longstride.cli.responder import LocalResponder, Messages, Responder
from longstride.defaults import DEFAULT_MODEL
from longstride.errors import ModelError, OptionError

if TYPE_CHECKING:
    from longstride import SamplingParams


@options.with_engine_options
@options.with_sampling_options
def chat(
    invocation: Context,
    engine: options.EngineArguments,
    sampling: options.SamplingArguments,
    model: Annotated[
        str | None,
        Argument(
            metavar="MODEL",
            help=f"{options.MODEL_HELP} With --url, one of the server's. "
            f"[default: {DEFAULT_MODEL}, or the server's first]",
        ),
    ] = None,
    url: Annotated[
        str | None, Option("--url", metavar="URL", help="Talk to this running server, and load nothing.")
    ] = None,
    api_key: options.ServersKey = None,
    system: Annotated[str | None, Option(metavar="TEXT", help="A system prompt.")] = None,
    image: options.Images = None,
    show_drafts: options.ShowDrafts = False,
    no_history: Annotated[
        bool, Option("--no-history", help="Neither read nor save earlier sessions' messages.")
    ] = False,
) -> None:
    """Talk with a model. From a pipe, each line is a message."""
    from longstride import SamplingParams

    params = SamplingParams(**sampling)
    opening = [] if system is None else [{"role": "system", "content": system}]
    pictures = [*map(read_picture, image or ())]
    with ExitStack() as stack:
        if url:
            from longstride.cli.address import Address
            from longstride.cli.remote import RemoteResponder

            _refuse_engine_flags(invocation, engine)
            responder: Responder = RemoteResponder(Address(url, api_key), model, sampling)
        else:
            responder = stack.enter_context(_loaded(model or DEFAULT_MODEL, engine, params, opening))
        conversation = Conversation(
            responder, opening, constrained=params.constrained, show_drafts=show_drafts
        )
        conversation.pictures = pictures
        if sys.stdin.isatty():
            from longstride.cli.editor import Editor, history_path

            conversation.converse(Editor(None if no_history else history_path()))
        else:
            lines = read_lines(sys.stdin.buffer, "Standard input")
            conversation.follow(line.removesuffix("\n") for line in lines)


@contextmanager
def _loaded(
    model: str, engine: options.EngineArguments, params: "SamplingParams", opening: Messages
) -> Iterator[Responder]:
    """Raises before anyone types if the model, the system prompt or the constraint cannot work."""
    from longstride import LLM

    with LLM(model, **options.applying_adapter(engine)) as llm:
        if not llm.has_chat_template:
            raise ModelError(
                f"{llm.name} has no chat template. Use its instruct version, "
                "or continue a text with `longstride run --raw`."
            )
        responder = LocalResponder(llm, params)
        responder.check([*opening, {"role": "user", "content": "Hi"}])
        yield responder


def _refuse_engine_flags(invocation: Context, engine: options.EngineArguments) -> None:
    """Variables are let pass, since they may have been set for the server."""
    for name in engine:
        if (source := invocation.get_parameter_source(name)) and source.name == "COMMANDLINE":
            raise OptionError(f"--{name.replace('_', '-')} cannot be used with --url. Give it to the server.")
