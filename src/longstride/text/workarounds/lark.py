"""Spells terminals so that llguidance's Lark takes them.

Its lexer is greedy and never backs up. So text and the plain-text delimiter that ends it must be one
terminal, and of two terminals that can start together, the shorter must not be a prefix of the longer.
"""

import json
from collections.abc import Iterable

ANY = "/(?s:.*)/"
# A rule that is just one reference, with no condition, loses the change that it makes to its number.
ALWAYS = "%if ge(_, 0)"


def literal(text: str) -> str:
    """A string in quotes. JSON leaves DEL bare, and Lark does not allow that."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(dict.fromkeys(options))})"


def without(allowed: str, delimiter: str) -> str:
    """The texts of `allowed` that lack `delimiter`, whose first character must not recur in it.

    Written as a plain regex: with Lark's `~`, a length limit beside it runs the lexer out of fuel.
    """
    first, *rest = (f"\\x{{{ord(character):x}}}" for character in delimiter)
    astray = ""  # what may follow the first character: the delimiter stops short, or goes wrong
    for expected in reversed(rest):
        further = f"|{expected}{astray}" if astray else ""
        astray = f"(?:[^{first}{expected}][^{first}]*{further})?"
    return f"({allowed}) & /[^{first}]*(?:{first}{astray})*/"
