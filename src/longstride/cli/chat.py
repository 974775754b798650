"""`longstride chat`: a conversation, typed or piped."""

import codecs
import sys
from collections.abc import Iterator
from typing import Annotated, BinaryIO

from typer import Option

from longstride.cli import options
from longstride.cli.files import decode_text
from longstride.defaults import DEFAULT_MODEL

_WIDE_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)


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
    with LLM(model, **engine) as llm:
        conversation = Conversation(llm, params, system, show_drafts=show_drafts)
        if sys.stdin is not None and sys.stdin.isatty():
            from longstride.cli.editor import Editor, history_path

            conversation.converse(Editor(None if no_history else history_path()))
        elif sys.stdin is not None:
            conversation.follow(_lines(sys.stdin.buffer))


def _lines(stream: BinaryIO) -> Iterator[str]:
    """Each as soon as it comes, for a program that waits for one answer before it sends the next line."""
    data, given = b"", 0
    for line in stream:
        data += line
        if data.startswith(_WIDE_MARKS):  # their line ends are not single bytes
            data += stream.read()
        text = decode_text(data, "Standard input")  # all of it, so that an error names the right line
        yield from text[given:].split("\n")
        given = len(text)
