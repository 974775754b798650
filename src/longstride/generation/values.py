"""Reads lists, NumPy arrays and torch tensors alike, without importing torch."""

import reprlib
import sys
from numbers import Integral
from typing import Any

from longstride.errors import RequestError


class ArgumentTypeError(RequestError, TypeError):
    """An argument of the wrong type. Callers who come from transformers catch it as a TypeError."""


def loaded_torch() -> Any:
    """Returns the torch module if the caller has imported it, or None."""
    return sys.modules.get("torch")


def plain(value: Any) -> Any:
    """Converts arrays, tensors, tuples and ranges to lists, and their scalars to Python's."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(value) if isinstance(value, tuple | range) else value


def token_id(value: object, name: str) -> int:
    """Reads a token id. It is not checked against the vocabulary, since padding may lie outside it."""
    token = plain(value)
    if not isinstance(token, Integral) or isinstance(token, bool):
        raise ArgumentTypeError(f"{name} holds {reprlib.repr(token)}, which is not a token id.", name)
    if not -(2**63) <= int(token) < 2**63:
        raise RequestError(f"{name} holds a number that does not fit in 64 bits.", name)
    return int(token)


def token_ids(value: object, name: str) -> list[int]:
    """Reads one token id, or a list of them."""
    items = plain(value)
    return [token_id(item, name) for item in (items if isinstance(items, list) else [items])]
