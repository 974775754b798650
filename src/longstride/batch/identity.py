"""All that decides a job's answers, as its records carry it. Every detail here is part of their format."""

import hashlib
import json
import math
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, TypeAlias

from longstride.batch.items import Item
from longstride.checkpoints import Checkpoint
from longstride.checkpoints.checkpoint import Presets
from longstride.identity import model_digest

Identity: TypeAlias = dict[str, Any]

DIGITS = 16
NO_SYSTEM = hashlib.sha256(b'""').hexdigest()[:DIGITS]  # how a job has --system ''
_INPUT = ("input", "requests")  # these change as the input grows


class InputDigest:
    """A digest of items in their order. It does not depend on how a table was saved."""

    def __init__(self) -> None:
        self._hash = hashlib.sha256()

    def add(self, item: Item) -> None:
        self._hash.update(row_digest(item).encode())

    def __str__(self) -> str:
        return self._hash.hexdigest()[:DIGITS]


def row_digest(item: Item) -> str:
    return _digest(item.text.encode(errors="surrogatepass"))


def identify(input_digest: str, checkpoint: Checkpoint, weights: str, flags: Mapping[str, Any]) -> Identity:
    """Returns a job's identity: numbers are kept as they are, and all else as a digest."""
    values = {
        name: value if isinstance(value, int | float) else _digest(json.dumps(value).encode())
        for name, value in sorted(flags.items())
    }
    model = model_digest(checkpoint)[:DIGITS]
    if checkpoint.presets != Presets():  # two of Ollama's models may share one file
        model = _digest((model + json.dumps(asdict(checkpoint.presets))).encode())
    return {"input": input_digest[:DIGITS], "model": model, "weights": weights, **values}


def token_limit(job: Identity) -> float:
    limit = job.get("max_tokens")
    return limit if isinstance(limit, int) else math.inf


def differences(before: Identity, now: Identity, retry: bool) -> list[str]:
    """Words each setting that has changed. A retry may raise the token limit, which no whole answer met."""
    changes = {
        name: _worded(name, before.get(name), now.get(name))
        for name in now | before
        if before.get(name) != now.get(name) and name not in _INPUT
    }
    if token_limit(now) > token_limit(before):
        change = changes.pop("max_tokens")
        changes |= {} if retry else {"max_tokens": f"{change} (--retry may raise it)"}
    return list(changes.values())


def _worded(name: str, before: object, now: object) -> str:
    if name == "model":
        return "the model has changed"
    flag = f"--{name.replace('_', '-')}"
    if before is None:
        return f"{flag} was not given then"
    if before is True or (isinstance(before, str) and name != "weights"):
        return f"{flag} was given then" if now is None else f"{flag} has changed"
    return f"{flag} was {before}"


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:DIGITS]
