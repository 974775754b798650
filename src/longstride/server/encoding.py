"""Writes JSON, and writes large replies a little at a time.

The native encoder holds the GIL until it is done, which for a large reply would stop the engine and every
stream for seconds.
"""

import json
from collections.abc import Iterable, Iterator

_ITEMS_AT_ONCE = 256  # tokens with their alternatives take a few milliseconds
SLICE_BYTES = 256 << 10

# ASCII only: some clients would split a line at U+2028 or U+0085.
encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def encode_gradually(value: object) -> Iterator[str]:
    """The same text as `encode`, in parts."""
    runs: list[list[object]] = []
    yield from _parts(value, runs)
    del value  # freeing millions of objects at once holds the GIL too, so they go a run at a time
    while runs:
        runs.pop()


def _parts(value: object, runs: list[list[object]]) -> Iterator[str]:
    if isinstance(value, dict) and value:
        for place, (key, item) in enumerate(value.items()):
            yield f"{',' if place else '{'}{encode(str(key))}:"
            yield from _parts(item, runs)
        yield "}"
    elif isinstance(value, list) and value and _is_container(value[0]):
        for place, item in enumerate(value):
            yield "," if place else "["
            yield from _parts(item, runs)
        yield "]"
    elif isinstance(value, list) and value:
        for start in range(0, len(value), _ITEMS_AT_ONCE):
            runs.append(value[start : start + _ITEMS_AT_ONCE])
            yield ("," if start else "[") + encode(runs[-1])[1:-1]
        yield "]"
    else:
        yield encode(value)


def in_slices(parts: Iterable[str]) -> list[bytes]:
    """The parts as bytes, in slices small enough that a socket's buffer stays small."""
    slices, pending = [], bytearray()
    for part in parts:
        pending += part.encode()
        while len(pending) > SLICE_BYTES:
            slices.append(bytes(pending[:SLICE_BYTES]))
            del pending[:SLICE_BYTES]
    return [*slices, bytes(pending)]


def _is_container(item: object) -> bool:
    """Whether it is a choice, an output item or a vector, which may be large, rather than a token."""
    if not isinstance(item, dict):
        return isinstance(item, list)
    return isinstance(item.get("index"), int) or isinstance(item.get("type"), str)
