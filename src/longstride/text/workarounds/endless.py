"""Finds Lark grammars that no finite text matches. llguidance accepts them, and would never let go."""

import json
import re
from collections import defaultdict

_TOKEN = re.compile(
    r"""(?P<head>^[ \t]*[?!]*(?P<defined>[A-Za-z_][\w-]*)[ \t]*(?:\.[ \t]*-?\d+[ \t]*)?
           (?:\[(?:"(?:\\.|[^"\\])*"|/(?:\\.|[^/\\])+/|[^]"/])*\])?(?:\.-?\d+)?[ \t]*:(?!:))
      | (?P<opaque>%(?:json|regex|llguidance)\s*)
      | (?://|\#|%(?:import|ignore|declare))[^\n]*
      | ->[ \t]*[\w-]+
      | (?P<literal>"(?:\\.|[^"\\])*"i?|/(?:\\.|[^/\\])+/[a-z]*|<[^<>\s]+>)
      | (?P<optional>[?*]|\{\s*0*\s*[,}])
      | (?P<name>[A-Za-z_][\w-]*)
      | (?P<mark>[|()\[\]])
      | (?P<unknown>[:%~&@])""",
    re.VERBOSE | re.MULTILINE,
)

_Rules = dict[str, list[list[str]]]  # each rule's alternatives, as the symbols that they cannot do without


def is_endless(lark: str) -> bool:
    """Whether no text matches a Lark grammar. False where it uses syntax that this does not follow."""
    rules = _read(lark)
    if rules is None or "start" not in rules:
        return False
    # A rule is finite once every rule in one of its alternatives is.
    waiting: dict[str, list[tuple[str, set[str]]]] = defaultdict(list)
    finite = []
    for name, alternatives in rules.items():
        for symbols in alternatives:
            needs = {symbol for symbol in symbols if symbol in rules}
            for symbol in needs:
                waiting[symbol].append((name, needs))
            if not needs:
                finite.append(name)
    for known in finite:  # it grows as we go
        for name, needs in waiting.pop(known, ()):
            needs.discard(known)
            if not needs:
                finite.append(name)
    return "start" not in finite


def _read(lark: str) -> _Rules | None:
    rules: _Rules = {}
    nesting: list[list[list[str]]] = [[[]]]  # the rule being read, then its open groups
    at = 0
    while found := _TOKEN.search(lark, at):
        at, kind, text, symbols = found.end(), found.lastgroup, found[0], nesting[-1][-1]
        if kind == "unknown":
            return None
        if kind == "head":
            nesting = [rules.setdefault(found["defined"], [[]])]
        elif kind == "opaque":
            try:
                at = json.JSONDecoder().raw_decode(lark, at)[1]
            except ValueError:
                return None
            symbols.append("")
        elif kind in ("literal", "name"):
            symbols.append(text if kind == "name" else "")
        elif kind == "optional" and symbols:
            symbols[-1] = ""
        elif text == "|":
            nesting[-1].append([])
        elif text in ("(", "["):
            symbols.append(f"({at}" if text == "(" else "")
            nesting.append(rules.setdefault(f"({at}", [[]]))
        elif text in (")", "]") and len(nesting) > 1:
            nesting.pop()
    return rules
