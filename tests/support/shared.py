"""Finds the outside material that some tests need: API schemas, real chat templates and JSON Schemas."""

import os
from pathlib import Path

import pytest


def shared_file(name):
    """Returns a file of the LONGSTRIDE_SHARED folder. Without it the test skips, or fails if CI is set."""
    folder = os.environ.get("LONGSTRIDE_SHARED")
    if not folder or not Path(folder, name).exists():
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop(f"LONGSTRIDE_SHARED does not name a folder with {name}")
    return Path(folder, name)
