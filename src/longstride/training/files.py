"""Writes files that appear whole or not at all."""

import os
from contextlib import suppress
from pathlib import Path

from longstride.errors import LongstrideError

_PARTIAL = ".partial"


def write_atomically(path: Path, data: bytes | memoryview, *, staging: Path | None = None) -> None:
    """Writes a file by way of the `staging` folder, by default its own. A kill leaves a stray file there."""
    partial = (staging or path.parent) / _PARTIAL
    try:
        partial.parent.mkdir(exist_ok=True)
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise LongstrideError(
            f"Cannot write {path}: {error.strerror}. Once that is put right, the same command resumes."
        ) from error
    finally:
        with suppress(OSError):
            partial.unlink()
