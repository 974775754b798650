"""`longstride run`: one prompt, one streamed answer."""

import re
import sys
import threading
from contextlib import closing
from pathlib import Path
from typing import Annotated

from typer import Option

from longstride.cli import options
from longstride.cli.answer import Answer
from longstride.cli.files import read_lines, read_text
from longstride.cli.pictures import read_picture, user_message
from longstride.cli.responder import LocalResponder
from longstride.cli.terminal import note
from longstride.defaults import DEFAULT_MODEL
from longstride.errors import OptionError, RequestError

_PATIENCE_SECONDS = 3


@options.with_engine_options
@options.with_sampling_options
def run(
    engine: options.EngineArguments,
    sampling: options.SamplingArguments,
    model: options.Model = DEFAULT_MODEL,
    prompt: Annotated[
        str | None, Option("--prompt", "-p", help="Piped input is appended to it. [default: standard input]")
    ] = None,
    image: options.Images = None,
    raw: Annotated[
        bool, Option("--raw", help="Continue the prompt as it is, with no chat template.")
    ] = False,
    prediction: Annotated[
        Path | None,
        Option(metavar="FILE", help="Text that the answer should mostly repeat. It only adds speed."),
    ] = None,
    show_drafts: options.ShowDrafts = False,
) -> None:
    """Stream the answer to one prompt."""
    from longstride import LLM, SamplingParams
    from longstride.text.messages import check_text

    params = SamplingParams(**sampling, prediction=read_text(prediction) if prediction else None)
    if raw and image:
        raise OptionError("--image cannot be used with --raw, since a picture goes in a chat's message.")
    pictures = [*map(read_picture, image or ())]
    text = _read_prompt(raw) if prompt is None else check_text(prompt, "the prompt")
    if prompt is not None and not sys.stdin.isatty():
        text = ("" if raw else "\n\n").join(filter(None, [text, _read_piped(raw)]))
    if not (text or pictures):
        raise RequestError("The prompt is empty. Give one with -p, or on standard input.")
    with LLM(model, **options.applying_adapter(engine)) as llm:
        given = text if raw else [user_message(text, pictures)]
        responder = LocalResponder(llm, params)
        with closing(responder.stream(given)) as updates:
            answer = Answer(responder, show_drafts=show_drafts)
            answer.report(answer.stream(updates), constrained=params.constrained)


def _read_piped(raw: bool) -> str:
    """Reads standard input, and says why if that takes long, as with a pipe that nobody closes."""
    advice = "Waiting for standard input, to append it. If there is none, add: < /dev/null"
    timer = threading.Timer(_PATIENCE_SECONDS, note, [advice])
    timer.start()
    try:
        return _read_prompt(raw)
    finally:
        timer.cancel()


def _read_prompt(raw: bool) -> str:
    if sys.stdin.isatty():
        print("Type a prompt, then Ctrl-D.", file=sys.stderr)
    text = "".join(read_lines(sys.stdin.buffer, "Standard input"))
    # Editors and `echo` add blank lines around a message. A raw prompt may mean them.
    return text if raw else re.sub(r"\A\s*\n", "", text).rstrip()
