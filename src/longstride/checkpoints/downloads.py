"""Says whether the Hub may be asked, for all that is opened in a context: a model, its drafter, an adapter.

By default it is asked only for what the cache lacks. A context holds on its own thread alone.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Literal

from longstride.errors import ModelError

_Policy = Literal["never", "if_missing", "always"]
_policy: ContextVar[_Policy] = ContextVar("downloads", default="if_missing")


def forbidden() -> AbstractContextManager[None]:
    """Within this context, a Hugging Face id opens only what the cache has."""
    return _asking("never")


def refreshing() -> AbstractContextManager[None]:
    """Within this context, a cached model is brought up to date, and counts as just downloaded."""
    return _asking("always")


def is_forbidden() -> bool:
    return _policy.get() == "never"


def is_refreshing() -> bool:
    return _policy.get() == "always"


def require_allowed(repo_id: str) -> None:
    """Raises if downloads are forbidden. It comes before the first request that opening `repo_id` makes."""
    if is_forbidden():
        raise ModelError(f"{repo_id} is not wholly on this machine. Run `longstride pull {repo_id}`.")


@contextmanager
def _asking(policy: _Policy) -> Iterator[None]:
    token = _policy.set(policy)
    try:
        yield
    finally:
        _policy.reset(token)
