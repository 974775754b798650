"""Reads how long a model is kept loaded, as Ollama's users write it."""

import math
import re

_SECONDS_IN = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_NUMBER = r"\d{1,20}(?:\.\d{1,20})?"
_TERM = rf"({_NUMBER}) ?({'|'.join(_SECONDS_IN)})"
_LONGEST = 1e9  # seconds, or about 30 years


def parse_duration(value: object) -> float:
    """Returns the seconds in a number, or in text such as 90, 5m or 1h30m. A negative time is for ever."""
    text = value.strip().lower() if isinstance(value, str) else ""
    if isinstance(value, int | float) and not isinstance(value, bool):
        seconds = value
    elif re.fullmatch(f"-?{_NUMBER}", text):
        seconds = float(text)
    elif re.fullmatch(f"-?(?:{_TERM}){{1,6}}", text):
        total = sum(float(count) * _SECONDS_IN[unit] for count, unit in re.findall(_TERM, text))
        seconds = -total if text.startswith("-") else total
    else:
        raise ValueError("should be a time such as 90s, 5m or 1h")
    return float(seconds) if 0 <= seconds <= _LONGEST else math.inf
