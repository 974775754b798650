"""The backend that runs an engine in this process."""

from longstride.server.local.backend import LocalBackend

__all__ = ["LocalBackend"]
