"""Keeps the work on a model's tokenizer from one of its loads to the next.

The tokenizers library holds the GIL while it builds one: for 0.1 s at 49,000 tokens, and 1.5 s at 262,000.
That would stop every other model's streams. A tokenizer takes only 12 to 80 MB.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeAlias, TypeVar, cast

T = TypeVar("T")

Memo: TypeAlias = dict[str, tuple[object, object]]  # for each piece of work, its inputs and its result

_memo: ContextVar[Memo | None] = ContextVar("memo", default=None)


@contextmanager
def remembering(memo: Memo) -> Iterator[None]:
    """Within this context, and on this thread, `remembered` reads and fills `memo`."""
    token = _memo.set(memo)
    try:
        yield
    finally:
        _memo.reset(token)


def remembered(name: str, inputs: object, work: Callable[[], T]) -> T:
    """Returns what `work` gives, or what it gave last time, if its `inputs` were equal."""
    if (memo := _memo.get()) is None:
        return work()
    if name not in memo or memo[name][0] != inputs:
        memo[name] = inputs, work()
    return cast(T, memo[name][1])
