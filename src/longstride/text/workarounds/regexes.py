"""Rewrites regexes as Lark terminals: without their anchors, and for text inside a JSON string."""

import json
import re
from collections.abc import Callable, Iterator
from functools import lru_cache

from llguidance import regex_to_lark

from longstride.text.schemas import SchemaError
from longstride.text.workarounds.json_schema import matches
from longstride.text.workarounds.lark import either

Respell = Callable[[str], str]  # from a regex for some texts, to one for those texts as a format writes them

ESCAPED = '"\\' + "".join(map(chr, range(32)))  # the characters that JSON escapes
_PLAIN = r'[^"\\\x00-\x1f]'
_PIECE = re.compile(
    r"""\(\?(?:P?<\w+>|[a-zA-Z-]*[:)]|<?[=!]) | \{[\d,\s]+\}
      | \\(?:[pPxuU]\{[^}]*\}|x..|u....|U.{8}|[pP].|.)
      | \[\^?\]?(?:\[:\^?\w+:\]|\\.|[^\]\\])*\] | .""",
    re.VERBOSE | re.DOTALL,
)
_NOT_REGULAR = re.compile(r"[$^]|\\[bBAZzk1-9]|\(\?<?[=!]")
_FLAGS = re.compile(r"\(\?([a-zA-Z]*)-?([a-zA-Z]*)([:)])")


def searching(pattern: str, respell: Respell = str) -> str:
    """The texts in which a schema's pattern is found."""
    anything = f"/{respell('(?s:.*)')}/"
    return either(
        f"{'' if at_start else anything} /{respell(regex)}/ {'' if at_end else anything}"
        for at_start, regex, at_end in _branches(_PIECE.findall(regex_to_lark(pattern, "dw")))
    )


def unanchored(regex: str) -> str:
    """A regex that must match a whole text, without the anchors that say so."""
    return "|".join(branch for _, branch, _ in _branches(_PIECE.findall(regex_to_lark(regex, ""))))


def _branches(
    pieces: list[str], at_start: bool = False, at_end: bool = False
) -> Iterator[tuple[bool, str, bool]]:
    """Each alternative, and whether it is anchored at its start and at its end."""
    branches: list[list[str]] = [[]]
    depth = 0
    for piece in pieces:
        depth += piece.startswith("(") - piece.endswith(")") * (piece[0] in "()")
        if piece == "|" and depth == 0:
            branches.append([])
        else:
            branches[-1].append(piece)
    for branch in branches:
        starts, ends = branch[:1] in (["^"], [r"\A"]), branch[-1:] in (["$"], [r"\z"])
        inner = branch[starts : len(branch) - ends]
        if not any(map(_NOT_REGULAR.fullmatch, inner)):
            yield at_start or starts, f"(?:{''.join(inner)})", at_end or ends
        elif inner[0] in ("(", "(?:") and inner.count(")") and _closing(inner) == len(inner) - 1:
            yield from _branches(inner[1:-1], at_start or starts, at_end or ends)
        else:
            raise SchemaError("its pattern has look-around, a back-reference or an inner anchor")


def _closing(pieces: list[str]) -> int | None:
    """Where the group that opens `pieces` closes."""
    depth = 0
    for at, piece in enumerate(pieces):
        depth += piece.startswith("(") - piece.endswith(")") * (piece[0] in "()")
        if depth == 0:
            return at
    return None


def in_json(regex: str) -> str:
    """A regex for the same texts inside a JSON string. Each text has one spelling: that of `json.dumps`."""
    pieces = []
    for piece, is_character in _characters(regex):
        if is_character and (found := _matched(piece, ESCAPED)):
            escapes = "|".join(re.escape(json.dumps(character)[2:-1]) for character in found)
            plain = _PLAIN if piece == "(?s:.)" or piece == "." else f"[{piece}&&{_PLAIN}]"
            is_single = piece[0] not in "[.(" and piece[1:2].lower() not in ("d", "w", "s", "p")
            piece = f"(?:{'' if is_single else plain + '|'}\\\\(?-i:{escapes}))"
        pieces.append(piece)
    return "".join(pieces)


def may_hold(regex: str, characters: str) -> bool:
    """Whether any part of `regex` matches one of `characters`."""
    return any(is_character and _matched(piece, characters) for piece, is_character in _characters(regex))


def _characters(regex: str) -> Iterator[tuple[str, bool]]:
    """The pieces of a regex, and whether each matches one character. A dot carries its flag with it."""
    dot_is_any = [False]  # for each open group
    for piece in _PIECE.findall(regex):
        flags = _FLAGS.fullmatch(piece)
        if (
            _NOT_REGULAR.fullmatch(piece)
            or (flags and "x" in flags[1])
            or (piece == ")" and not dot_is_any[1:])
        ):
            raise SchemaError("its regex cannot be followed inside a JSON string")
        if piece[0] == "(" and piece[-1] != ")":
            dot_is_any.append(dot_is_any[-1])
        elif piece == ")":
            dot_is_any.pop()
        if flags:
            dot_is_any[-1] = ("s" in flags[1] or dot_is_any[-1]) and "s" not in flags[2]
        yield "(?s:.)" if piece == "." and dot_is_any[-1] else piece, piece[0] not in "()|*+?{"


@lru_cache(4096)
def _matched(piece: str, characters: str) -> str:
    if len(piece) == 1 and piece != ".":
        return piece * (piece in characters)
    return "".join(character for character in characters if matches(f"/{piece}/", character))
