"""Lets a caller rule out the network for all that is opened below it: a model, a drafter, an adapter."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from longstride.errors import ModelError

_forbidden: ContextVar[bool] = ContextVar("downloads_forbidden", default=False)


@contextmanager
def forbidden() -> Iterator[None]:
    """Within this context, and on this thread, a Hugging Face id opens only what the cache has."""
    token = _forbidden.set(True)
    try:
        yield
    finally:
        _forbidden.reset(token)


def require_allowed(repo_id: str) -> None:
    """Raises if downloads are forbidden. It comes before the first request that opening `repo_id` makes."""
    if _forbidden.get():
        raise ModelError(f"{repo_id} is not wholly on this machine. Run `longstride pull {repo_id}`.")
