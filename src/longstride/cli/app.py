"""Gathers the commands, and turns errors into one line and an exit code."""

import os
import sys
from typing import Annotated

import typer

from longstride.cli.batch import batch
from longstride.cli.bench import bench
from longstride.cli.chat import chat
from longstride.cli.doctor import doctor
from longstride.cli.run import run
from longstride.cli.serve import serve
from longstride.cli.terminal import printable
from longstride.cli.top import top
from longstride.errors import LongstrideError, OptionError, RequestError

app = typer.Typer(
    help="LLM inference for CPUs, with speculation that never changes the answer.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(run)
app.command()(chat)
app.command()(serve)
app.command()(batch)
app.command()(top)
app.command()(bench)
app.command()(doctor)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"longstride {version('longstride')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    """Exits with 2 for bad usage, 1 for any other failure, and 130 after Ctrl-C."""
    try:
        app(prog_name="longstride")
    except LongstrideError as error:
        print(f"longstride: {printable(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, OptionError | RequestError) else 1)
    except OSError as error:  # what is read has errors of its own, so this is a full disk or the like
        print(f"longstride: {error.strerror or error}.", file=sys.stderr)
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the last flush fails again
        sys.exit(1)
