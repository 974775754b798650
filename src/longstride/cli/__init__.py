"""The `longstride` command. Each command imports the engine only when it runs, so help comes at once."""

from longstride.cli.app import main

__all__ = ["main"]
