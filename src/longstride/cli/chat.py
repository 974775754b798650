"""`longstride chat`: a conversation, typed or piped."""

import sys
from typing import Annotated

from typer import Option

from longstride.cli import options
from longstride.cli.files import decode_lines
from longstride.defaults import DEFAULT_MODEL


@options.with_engine_options
@options.with_sampling_options
def chat(
    engine: options.EngineArguments,
    sampling: options.SamplingArguments,
    model: options.Model = DEFAULT_MODEL,
    system: Annotated[str | None, Option(metavar="TEXT", help="A system prompt.")] = None,
    show_drafts: options.ShowDrafts = False,
    no_history: Annotated[
        bool, Option("--no-history", help="Neither read nor save earlier sessions' messages.")
    ] = False,
) -> None:
    """Talk with a model. From a pipe, each line is a message."""
    from longstride import LLM, SamplingParams
    from longstride.cli.conversation import Conversation

    params = SamplingParams(**sampling)
    with LLM(model, **options.applying_adapter(engine)) as llm:
        conversation = Conversation(llm, options.for_people(params, llm), system, show_drafts=show_drafts)
        if sys.stdin.isatty():
            from longstride.cli.editor import Editor, history_path

            conversation.converse(Editor(None if no_history else history_path()))
        else:
            conversation.follow(decode_lines(sys.stdin.buffer, "Standard input"))
