"""Decides how large a head is, and how much of the disk its training may take."""

import shutil
from pathlib import Path

from longstride.errors import OptionError
from longstride.machine import format_size
from longstride.models.trained_head import HeadShape
from longstride.training.samples import MAX_ROWS, row_bytes

_HEAD_SIZE = 64
_WINDOW = 256
_MIN_ROWS = 8 * MAX_ROWS
# A checkpoint has up to six floats for each weight, and is on the disk twice while it is replaced.
_BYTES_FOR_A_WEIGHT = 2 * 6 * 4


def shape_for(hidden: int) -> HeadShape:
    """Returns a head's shape. It is narrow: an hour's samples fill no more, and drafts would cost more."""
    heads = max(2, hidden // (2 * _HEAD_SIZE))
    return HeadShape(hidden, 2 * hidden, heads, heads, _HEAD_SIZE, 10_000, _WINDOW)


def fit_disk(shape: HeadShape, limit: int, folder: Path, rows: int) -> tuple[int, int]:
    """Returns the bytes that a run in `folder` may take, and the sample rows that fit. It has `rows` now."""
    hidden, attention = shape.hidden_size, shape.num_attention_heads * shape.head_dim
    weights = hidden * (2 * hidden + 4 * attention + 3 * shape.intermediate_size)
    taken = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    free = taken + shutil.disk_usage(folder).free * 9 // 10
    fixed = weights * _BYTES_FOR_A_WEIGHT
    least = fixed + max(_MIN_ROWS, rows) * row_bytes(hidden)
    if least > min(limit, free):
        short = f"--disk is {format_size(limit)}" if least > limit else f"{format_size(free)} is free"
        raise OptionError(f"Training a head for this model needs {format_size(least)} of disk, but {short}.")
    return min(limit, free), (min(limit, free) - fixed) // row_bytes(hidden)
