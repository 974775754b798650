"""A script that tries a grammar in a process of its own: python trial.py FORMAT SECONDS BYTES < TEXT.

llguidance overflows its stack on some grammars and runs for minutes on others, and neither can be stopped
from inside the process. This prints the grammar in llguidance's own form, or exits with 1 and a reason.
"""

import re
import resource
import sys
import threading
from contextlib import suppress
from typing import Any

from llguidance import LLMatcher, grammar_from

_STACK_BYTES = 1 << 20  # half of the smallest that the grammar will later run on


def brief(reason: str) -> str:
    """One line from one of llguidance's errors, without the source that it quotes."""
    if reason.startswith("NoExtensionBias"):
        return "no text can match it from here"
    reason = re.split(r"\n\s*\d+ \| |\n<non-verbose/>", reason)[0]
    return " ".join(reason.split())[:400].rstrip(".")


def _try(grammar_format: Any, text: str, outcome: list[str]) -> None:
    try:
        grammar = grammar_from(grammar_format, text)
        outcome += [grammar, LLMatcher.validate_grammar(grammar)]
    except BaseException as error:  # a panic is not an Exception
        outcome += ["", str(error) or repr(error)]


def main(grammar_format: str, seconds: str, memory: str) -> None:
    limits = {resource.RLIMIT_CORE: 0, resource.RLIMIT_CPU: int(seconds), resource.RLIMIT_DATA: int(memory)}
    for limit, value in limits.items():
        with suppress(ValueError, OSError):  # a tighter limit holds already, or the system has none
            resource.setrlimit(limit, (value, value))
    outcome: list[str] = []
    threading.stack_size(_STACK_BYTES)
    thread = threading.Thread(target=_try, args=(grammar_format, sys.stdin.buffer.read().decode(), outcome))
    thread.start()
    thread.join()
    grammar, reason = outcome
    sys.stdout.buffer.write((reason or grammar).encode())
    sys.exit(1 if reason else 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
