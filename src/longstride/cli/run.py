"""`longstride run`: one prompt, one streamed answer."""

import sys
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from longstride.cli import options
from longstride.cli.files import decode_text, read_text
from longstride.cli.terminal import printable
from longstride.defaults import DEFAULT_MODEL
from longstride.errors import RequestError

if TYPE_CHECKING:
    from longstride import Piece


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
        print(_show(pieces, params.constrained), file=sys.stderr)


def _read_prompt(raw: bool) -> str:
    if sys.stdin is None:
        return ""
    if sys.stdin.isatty():
        print("Type a prompt, then Ctrl-D.", file=sys.stderr)
    text = decode_text(sys.stdin.buffer.read(), "Standard input")
    return text if raw else text.removesuffix("\n")  # as `echo` adds; a raw prompt may mean it


def _show(pieces: Iterator["Piece"], constrained: bool) -> str:
    """Writes the answer, exactly as it is unless to a terminal. Returns a line about its speed."""
    on_terminal = sys.stdout.isatty()
    times, line_open, thinking = [time.perf_counter()], False, False
    try:
        for piece in pieces:
            times[2:] = [time.perf_counter()]
            if piece.reasoning and sys.stderr.isatty():  # a pipe gets the answer alone
                print(printable(piece.reasoning), end="", file=sys.stderr, flush=True)
                thinking = True
            if thinking and (piece.text or piece.completion):
                print("\n", file=sys.stderr)
                thinking = False
            if piece.text:
                shown = printable(piece.text) if on_terminal else piece.text
                sys.stdout.buffer.write(
                    shown.encode(sys.stdout.encoding if on_terminal else "utf-8", "replace")
                )
                sys.stdout.buffer.flush()
                line_open = not piece.text.endswith("\n")
    finally:
        if line_open and (on_terminal or sys.stderr.isatty()):  # a pipe may well end on the same screen
            print(file=sys.stdout if on_terminal else sys.stderr, flush=True)
    result = piece.completion
    assert result is not None
    if result.reasoning and not result.text and result.finish_reason == "length":
        print(
            "The token limit came while the model was still reasoning, so there is no answer.",
            file=sys.stderr,
        )
    elif constrained and result.finish_reason == "length":
        print("The answer was cut short by the token limit, so it may not be valid.", file=sys.stderr)
    tokens = len(result.token_ids)
    rate = (tokens - 1) / (times[-1] - times[1]) if len(times) > 2 else tokens / (times[1] - times[0])
    return (
        f"{tokens} tokens, {rate:.1f} tokens/s, {tokens / result.speculation.steps:.2f} tokens per step, "
        f"{times[1] - times[0]:.2f} s to first token, seed {result.seed}"
    )
