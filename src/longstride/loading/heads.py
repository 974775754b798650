"""Keeps the heads that are trained with no folder named: in our cache, under their model's fingerprint."""

import os
from pathlib import Path

from longstride.checkpoints import layout
from longstride.errors import OptionError
from longstride.graph import Weights

_DIGITS = 16


def head_folder(weights: Weights) -> Path:
    """Returns the folder for these weights' head, which need not exist."""
    if (heads := _heads_folder()) is None:
        raise OptionError("There is no home folder to keep a head in. Name a folder with -o.")
    return heads / weights.fingerprint()[:_DIGITS]


def find_head(weights: Weights) -> Path | None:
    """Returns the folder of a finished head for these weights, if there is one."""
    heads = _heads_folder()
    # These calls, unlike Path's, take a folder that may not be read for one that is not there.
    if heads is None or not os.path.isdir(heads):  # noqa: PTH112 (and most users are spared the fingerprint)
        return None
    folder = head_folder(weights)
    return folder if os.path.isfile(folder / layout.CONFIG) else None  # noqa: PTH113


def _heads_folder() -> Path | None:
    """Returns None for a user with no home, as in some containers."""
    own, shared = os.environ.get("LONGSTRIDE_CACHE"), Path(os.environ.get("XDG_CACHE_HOME", ""))
    try:
        cache = Path(own) if own else (shared if shared.is_absolute() else Path("~/.cache")) / "longstride"
        return cache.expanduser().absolute() / "heads"
    except RuntimeError:
        return None
