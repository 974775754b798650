"""Spells terminals so that llguidance's Lark takes them.

Its lexer is greedy and never backs up. So text and the plain-text delimiter that ends it must be one
terminal, and of two terminals that can start together, the shorter must not be a prefix of the longer.
"""

import json
import re
from collections.abc import Iterable

from llguidance import regex_to_lark

from longstride.text.schemas import SchemaError

ANY = "/(?s:.*)/"
_PATTERN_PIECE = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|\(\?<?[=!]|.", re.DOTALL)
_NOT_REGULAR = re.compile(r"[$^]|\\[bBAZzk1-9]|\(\?<?[=!]")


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


def searching(pattern: str) -> str:
    """The texts in which a schema's pattern is found. A terminal matches whole texts, and has no anchors."""
    branches: list[list[str]] = [[]]
    depth = 0
    for piece in _PATTERN_PIECE.findall(pattern):
        depth += piece.startswith("(") - (piece == ")")
        if piece == "|" and depth == 0:
            branches.append([])
        else:
            branches[-1].append(piece)
    options = []
    for pieces in branches:
        at_start, at_end = pieces[:1] == ["^"], pieces[-1:] == ["$"]
        inner = pieces[at_start : len(pieces) - at_end]
        if any(map(_NOT_REGULAR.fullmatch, inner)):
            raise SchemaError("its pattern has look-around, a back-reference or an inner anchor")
        regex = regex_to_lark("".join(inner), "dw")
        options.append(f"{'' if at_start else ANY} /(?:{regex})/ {'' if at_end else ANY}")
    return either(options)
