"""`longstride pull`, `list` and `rm`: the models on this machine."""

import time
from typing import Annotated

from typer import Argument, Option, confirm

from longstride.cli import options
from longstride.cli.terminal import note, printable
from longstride.errors import ModelError

_HubModel = Annotated[str, Argument(help="A Hugging Face id, or repo:QUANT.")]


def pull(
    model: _HubModel,
    revision: options.Revision = None,
    draft: Annotated[
        str,
        Option(metavar="auto|none|MODEL", help="The drafter to fetch too. auto is the one that suits it."),
    ] = "auto",
) -> None:
    """Download a model and its drafter, or bring them up to date."""
    from longstride.checkpoints import downloads
    from longstride.loading.options import EngineOptions
    from longstride.loading.preparing import fetch_model
    from longstride.loading.recording import open_draft, read_target

    engine = EngineOptions(revision=revision, draft=draft)
    with downloads.refreshing():
        checkpoint = fetch_model(model, engine)
        if (named := engine.named_draft()) is not None:
            open_draft(named, read_target(checkpoint, engine), progress=True)
    note(f"{model} is ready, in {checkpoint.folder}.")


def list_models() -> None:
    """Show the models on this machine that can be run."""
    from longstride.loading.local import local_models
    from longstride.machine import format_size

    rows = [
        (
            printable(model.name),
            format_size(model.size),
            time.strftime("%Y-%m-%d", time.localtime(model.modified)),
        )
        for model in local_models()
    ]
    if not rows:
        note("There are no models yet. Get one with `longstride pull MODEL`.")
        return
    width = max(len(name) for name, *_ in rows)
    for name, size, date in (("NAME", "SIZE", "MODIFIED"), *rows):
        print(f"{name:<{width}}  {size:>9}  {date}")


def rm(
    model: _HubModel,
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask first.")] = False,
) -> None:
    """Delete a model from the Hugging Face cache, which other programs share."""
    from longstride.checkpoints.hub_removal import plan_removal
    from longstride.machine import format_size

    removal = plan_removal(model)
    size = format_size(removal.expected_freed_size)
    if not yes:
        what = model if ":" in model else f"every file and revision of {model}"
        question = f"Other programs may use the Hugging Face cache too. Delete {what} ({size})?"
        confirm(printable(question), abort=True, err=True)
    removal.execute()
    # huggingface_hub only logs what it could not delete.
    if left := [path for path in (*removal.repos, *removal.files) if path.is_symlink() or path.exists()]:
        raise ModelError(f"Cannot delete {left[0]}. Check that you may write there.")
    note(f"Deleted {model}, which freed {size}.")
