"""All that decides a job's answers, as its records carry it. Every detail here is part of their format."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, TypeAlias

from longstride.checkpoints import Checkpoint
from longstride.checkpoints.checkpoint import Presets
from longstride.identity import model_digest

Identity: TypeAlias = dict[str, Any]

_DIGITS = 16


def identify(input_digest: str, checkpoint: Checkpoint, weights: str, flags: Mapping[str, Any]) -> Identity:
    """Returns a job's identity: numbers are kept as they are, and all else as a digest."""
    values = {
        name: value if isinstance(value, int | float) else _digest(json.dumps(value).encode())
        for name, value in sorted(flags.items())
    }
    model = model_digest(checkpoint)[:_DIGITS]
    if checkpoint.presets != Presets():  # two of Ollama's models may share one file
        model = _digest((model + json.dumps(asdict(checkpoint.presets))).encode())
    return {"input": input_digest[:_DIGITS], "model": model, "weights": weights, **values}


def differences(before: Identity, now: Identity) -> list[str]:
    return [
        _worded(name, before.get(name), now.get(name))
        for name in now | before
        if before.get(name) != now.get(name)
    ]


def _worded(name: str, before: object, now: object) -> str:
    if name in ("input", "model"):
        return f"the {name} has changed"
    flag = f"--{name.replace('_', '-')}"
    if before is None:
        return f"{flag} was not given then"
    if before is True or (isinstance(before, str) and name != "weights"):
        return f"{flag} was given then" if now is None else f"{flag} has changed"
    return f"{flag} was {before}"


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:_DIGITS]
