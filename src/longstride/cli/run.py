"""`longstride run`: one prompt, one streamed answer."""

import re
import sys
from contextlib import closing
from pathlib import Path
from typing import Annotated

from typer import Option

from longstride.cli import options
from longstride.cli.answer import Answer
from longstride.cli.files import decode_text, read_text
from longstride.defaults import DEFAULT_MODEL
from longstride.errors import RequestError


@options.with_engine_options
@options.with_sampling_options
def run(
    engine: options.EngineArguments,
    sampling: options.SamplingArguments,
    model: options.Model = DEFAULT_MODEL,
    prompt: Annotated[str | None, Option("--prompt", "-p", help="[default: standard input]")] = None,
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

    params = SamplingParams(**sampling, prediction=read_text(prediction) if prediction else None)
    text = _read_prompt(raw) if prompt is None else prompt
    if not text:
        raise RequestError("The prompt is empty. Give one with -p, or on standard input.")
    with (
        LLM(model, **engine) as llm,
        closing(llm.stream(text if raw else [{"role": "user", "content": text}], params)) as pieces,
    ):
        answer = Answer(show_drafts=show_drafts)
        answer.report(answer.stream(pieces), constrained=params.constrained)


def _read_prompt(raw: bool) -> str:
    if sys.stdin.isatty():
        print("Type a prompt, then Ctrl-D.", file=sys.stderr)
    text = decode_text(sys.stdin.buffer.read(), "Standard input")
    # Editors and `echo` add blank lines around a message. A raw prompt may mean them.
    return text if raw else re.sub(r"\A\s*\n", "", text).rstrip()
