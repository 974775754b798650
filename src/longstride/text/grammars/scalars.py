"""Reads the keywords of strings and numbers."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

from longstride.text.grammars.cases import Number, String
from longstride.text.grammars.keywords import Keywords
from longstride.text.grammars.references import Part
from longstride.text.workarounds.json_schema import FORMATS, Verdict, finds, judge

_TESTS: dict[str, Callable[[Fraction, Fraction], bool]] = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
    "multipleOf": lambda value, step: value % step == 0,
}
_TOO_HARD = "is too complex to enforce, alone or beside the keywords that go with it"


def read_string(keywords: Keywords, parts: Sequence[Part], *, with_formats: bool = True) -> String | None:
    """The strings that fit all of `parts`, or None if there are none."""
    case = String(*keywords.counts(parts, "Length"))
    if case.most is not None and case.most < case.least:
        return None
    steps = [(found, "patterns") for found in keywords.each(parts, "pattern") if is_regular(keywords, found)]
    if with_formats:
        steps += [(found, "formats") for found in keywords.each(parts, "format") if found.value in FORMATS]
    for found, field in steps:
        change: dict[str, Any] = {field: (*getattr(case, field), found.value)}
        stricter = replace(case, **change)
        if (verdict := judge(stricter.schema())) is Verdict.EMPTY:
            return None
        if verdict is Verdict.ENFORCED:
            case = stricter
        else:
            keywords.cannot(found.path, _TOO_HARD)
    return case


def is_regular(keywords: Keywords, found: Part, pattern: str | None = None) -> bool:
    """Whether a pattern can be enforced. It is the value of `found`, unless it is given."""
    if judge(String(patterns=(found.value if pattern is None else pattern,)).schema()) is Verdict.REFUSED:
        keywords.cannot(found.path, "has look-around, \\b or a back-reference, or is not a valid regex")
        return False
    return True


def read_number(keywords: Keywords, parts: Sequence[Part], kind: str) -> Number | None:
    """The numbers that fit all of `parts`, or None if there are none."""
    limits = _limits(keywords, parts)
    whole = {"type": kind} | ({"allOf": [{keyword: limit} for keyword, limit, _ in limits]} if limits else {})
    if not limits or judge(whole) is Verdict.ENFORCED:
        return Number(kind, whole)
    kept: list[dict[str, Any]] = []
    for keyword, limit, found in limits:
        if (verdict := judge({"type": kind, "allOf": [*kept, {keyword: limit}]})) is Verdict.EMPTY:
            return None
        if verdict is Verdict.ENFORCED:
            kept.append({keyword: limit})
        else:
            keywords.cannot(found.path, "has too many digits")
    return Number(kind, {"type": kind, "allOf": kept or [{}]})


def fits(keywords: Keywords, parts: Sequence[Part], value: object) -> bool:
    """Whether a constant meets the other keywords of `parts`."""
    if isinstance(value, str):
        least, most = keywords.counts(parts, "Length")
        patterns = (found.value for found in keywords.each(parts, "pattern") if is_regular(keywords, found))
        is_sized = least <= len(value) and (most is None or len(value) <= most)
        return is_sized and all(finds(pattern, value) for pattern in patterns)
    if value is None or isinstance(value, bool):
        return True
    # Through their decimal text, so that 0.3 is a multiple of 0.1.
    limits = _limits(keywords, parts)
    return all(_TESTS[keyword](Fraction(str(value)), Fraction(str(limit))) for keyword, limit, _ in limits)


def _limits(keywords: Keywords, parts: Sequence[Part]) -> list[tuple[str, float, Part]]:
    limits = []
    for part in parts:
        for keyword in _TESTS:
            if (found := keywords.get(part, keyword)) and not isinstance(found.value, bool):
                exclusive = f"exclusive{keyword.title()}"  # in draft 4, a flag beside the bound
                limits.append(
                    (exclusive if part.keywords.get(exclusive) is True else keyword, found.value, found)
                )
    return limits
