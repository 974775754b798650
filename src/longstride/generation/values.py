"""Lists, NumPy arrays and torch tensors, read alike and without importing torch."""

import reprlib
import sys
from numbers import Integral
from typing import Any

from longstride.errors import RequestError


class ArgumentTypeError(RequestError, TypeError):
    """Callers who come from transformers catch a wrong type as a TypeError."""


def loaded_torch() -> Any:
    """The torch module if the caller has imported it, or None."""
    return sys.modules.get("torch")


def plain(value: Any) -> Any:
    """Arrays, tensors, tuples and ranges as lists, and their scalars as Python's."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(value) if isinstance(value, tuple | range) else value


def token_id(value: object, name: str) -> int:
    """Only the engine knows the vocabulary, and padding may lie outside it."""
    token = plain(value)
    if not isinstance(token, Integral) or isinstance(token, bool):
        raise ArgumentTypeError(f"{name} holds {reprlib.repr(token)}, which is not a token id.", name)
    if not -(2**63) <= int(token) < 2**63:
        raise RequestError(f"{name} holds a number that does not fit in 64 bits.", name)
    return int(token)


def token_ids(value: object, name: str) -> list[int]:
    """One id, or a list of them."""
    items = plain(value)
    return [token_id(item, name) for item in (items if isinstance(items, list) else [items])]
