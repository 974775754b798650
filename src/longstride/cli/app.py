"""Gathers the commands, and turns errors into one line and an exit code."""

import logging
import os
import signal
import sys
import warnings
from pathlib import Path
from typing import Annotated

import typer
from typer.core import TyperGroup

from longstride.cli.batch import batch
from longstride.cli.bench import bench
from longstride.cli.chat import chat
from longstride.cli.doctor import doctor
from longstride.cli.run import run
from longstride.cli.serve import serve
from longstride.cli.store import list_models, pull, rm
from longstride.cli.terminal import printable
from longstride.cli.top import top
from longstride.cli.train_head import train_head
from longstride.cli.variables import read_variables
from longstride.errors import LongstrideError, OptionError, RequestError

app = typer.Typer(
    help="LLM inference for CPUs, with speculation that never changes the answer.",
    epilog="Every option can come from a variable, as --max-tokens from LONGSTRIDE_MAX_TOKENS.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(run)
app.command()(chat)
app.command()(serve)
app.command()(pull)
app.command("list")(list_models)
app.command()(rm)
app.command()(batch)
app.command()(top)
app.command()(train_head)
app.command()(bench)
app.command()(doctor)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"longstride {version('longstride')}")
        raise typer.Exit


@app.callback()
def _options(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    name = context.invoked_subcommand
    if isinstance(group := context.command, TyperGroup) and name and name != "rm":  # no variable deletes
        context.default_map = {name: read_variables(group.commands[name])}


def main() -> None:
    """Runs a command. Exits 2 for bad usage, 130 on Ctrl-C, 141 on a closed pipe, 1 on other failures."""
    _open_closed_streams()
    warnings.filterwarnings("ignore", module=r"PIL\.")  # a bad picture gets an error of our own
    if logging.lastResort:
        logging.lastResort.setFormatter(_PrintableLog())
    try:
        app(prog_name="longstride")
    except SystemExit as end:
        if isinstance(end.__context__, BrokenPipeError):  # which Typer reports as a failure
            sys.exit(128 + signal.SIGPIPE)
        if end.__context__ and isinstance(end.__context__.__cause__, KeyboardInterrupt):
            # A shell's loop stops only if the signal itself ends us. Python sees to that, after cleaning up.
            sys.excepthook = lambda *_: None
            raise KeyboardInterrupt from None
        raise
    except LongstrideError as error:
        print(f"longstride: {printable(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, OptionError | RequestError) else 1)
    except OSError as error:  # what is read has errors of its own, so this is a full disk or the like
        print(f"longstride: {error.strerror or error}.", file=sys.stderr)
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the last flush fails again
        sys.exit(1)


def _open_closed_streams() -> None:
    """Fills any closed standard stream, or a file opened later would take its number and its messages."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, Path(os.devnull).open(mode, errors="backslashreplace"))  # noqa: SIM115


class _PrintableLog(logging.Formatter):
    """Makes log lines printable, since a logged failure may quote a prompt or a model's text."""

    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))
