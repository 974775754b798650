"""Lets every option come from a variable: LONGSTRIDE_MAX_QUEUE for --max-queue. The command line wins."""

import json
import os
from contextlib import suppress
from typing import Any

_PREFIX = "LONGSTRIDE_"
# The arguments that have a variable, where a command can do without them.
_ARGUMENTS = {"model": "MODEL", "models": "MODEL", "url": "URL"}


def read_variables(command: Any) -> dict[str, list[str]]:
    """Ties a command's parameters to their variables. Returns the defaults of those that take lists.

    Typer would split a list at spaces, which a stop string or a path may hold.
    """
    lists = {}
    for parameter in command.params:
        if (name := _variable(parameter)) is None or not (value := os.environ.get(name)):
            continue
        if parameter.multiple or parameter.nargs == -1:
            lists[parameter.name] = _split(value)
        else:
            parameter.envvar, parameter.show_envvar = name, True  # so that an error names it
    return lists


def _variable(parameter: Any) -> str | None:
    if flag := next((flag for flag in parameter.opts if flag.startswith("--")), None):
        return _PREFIX + str(flag[2:].upper().replace("-", "_"))
    is_optional = parameter.name in _ARGUMENTS and not parameter.required
    return _PREFIX + _ARGUMENTS[parameter.name] if is_optional else None


def _split(value: str) -> list[str]:
    """Reads a JSON list of strings, or else values between commas."""
    with suppress(ValueError, RecursionError):
        if isinstance(items := json.loads(value), list) and all(isinstance(item, str) for item in items):
            return items
    return [item.strip() for item in value.split(",") if item.strip()]
