"""Files that appear whole or not at all."""

import os
from pathlib import Path

_PARTIAL = ".partial"


def write_atomically(path: Path, data: bytes | memoryview, *, staging: Path | None = None) -> None:
    """It is written in the `staging` folder, by default its own. A kill leaves one stray file there."""
    partial = (staging or path.parent) / _PARTIAL
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
