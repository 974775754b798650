"""Puts a custom tool's grammar inside a call's, as the text of a string.

A grammar without recursion becomes one terminal, which is exact. One with recursion keeps its rules. The
lexer never backs up, so that is refused where a terminal could run on into an escape or the string's end.
"""

import json
import re
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter

from longstride.text.grammars.cases import InputFormat
from longstride.text.grammars.lark import Lark
from longstride.text.schemas import SchemaError
from longstride.text.workarounds.endless import is_endless
from longstride.text.workarounds.lark import without
from longstride.text.workarounds.regexes import ESCAPED, in_json, may_hold, unanchored

_STRING = r'"(?:\\.|[^"\\\n])*"'
_TOKEN = re.compile(
    rf"""(?P<head>^[ \t]*[?!]*(?P<defined>[A-Za-z_][\w-]*)(?:\.-?\d+)?[ \t]*:)
      | %import[ \t]+common(?:\.(?P<common>\w+)(?:[ \t]*->[ \t]*(?P<alias>\w+))?|[ \t]*\((?P<several>[^)]*)\))
      | (?P<ignore>%ignore)
      | (?P<blank>(?://|\#)[^\n]*|->[ \t]*[\w-]+|[ \t]+|\s)
      | (?P<low>{_STRING})[ \t]*\.\.[ \t]*(?P<high>{_STRING})
      | (?P<string>{_STRING})(?P<folded>i?)
      | /(?P<regex>(?:\\.|[^/\\])+)/(?P<flags>[a-z]*)
      | (?P<name>[A-Za-z_][\w-]*)
      | (?P<mark>[|()\[\]?*+]|\{{[\d, ]+\}}|~[ \t]*\d+(?:[ \t]*\.\.[ \t]*\d+)?)
      | (?P<unknown>.)""",
    re.VERBOSE | re.MULTILINE,
)
# Those of Lark's common terminals that can hold a character which JSON escapes. The others are imported.
_COMMON = {
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
    "WS": r"[ \t\n\f\r]+",
    "WS_INLINE": r"[ \t]+",
    "ESCAPED_STRING": r'"(?:\\.|[^"\\])*"',
    "SH_COMMENT": r"#.*",
    "CPP_COMMENT": r"\/\/.*",
    "SQL_COMMENT": r"--.*",
    "C_COMMENT": r"\/\*(?:[^*]|\*+[^*\/])*\*+\/",
}
_IGNORED = "%IGNORED"
_OPEN_END = re.compile(r"(?:[*+?\]]|(?<!\\x)\{[\d, ]+\})\)*$|~")

_Item = tuple[str, str]  # "regex", "name", "common" or "mark", and its text


def embed(lark: Lark, grammar: InputFormat, delimiter: str | None = None) -> str:
    """An expression for the grammar's texts: as a JSON string, or else raw and followed by `delimiter`."""
    if grammar.syntax == "regex":
        definitions = {"start": [("regex", unanchored(grammar.definition))]}
    else:
        definitions = _definitions(grammar.definition)
    uses = {name: {text for kind, text in items if kind == "name"} for name, items in definitions.items()}
    if not definitions.keys() >= {"start"}.union(*uses.values()) or is_endless(grammar.definition):
        raise SchemaError("its grammar lacks a rule, or has no end")
    try:
        TopologicalSorter(uses).prepare()
        is_recursive = False
    except CycleError:
        is_recursive = True
    names = {name: lark.reserve("r" if is_recursive and _is_rule(name) else "T") for name in definitions}
    gap = f"{names[_IGNORED]}*" if _IGNORED in names else ""

    def spelled(kind: str, text: str) -> str:
        if kind == "regex":
            return f"/{text if delimiter else in_json(text)}/"
        return names[text] if kind == "name" else lark.common(text) if kind == "common" else text

    def lexeme(item: _Item) -> str:
        """A terminal in a rule, with any ignored text before it."""
        body = f"{gap} {spelled(*item)}"
        if is_recursive and _may_run_on([item], definitions, delimiter[0] if delimiter else ESCAPED):
            raise SchemaError("its grammar is recursive, and a terminal could run past its end")
        return lark.terminal(without(body, delimiter) if is_recursive and delimiter else body)

    for name, items in definitions.items():
        parts = [lexeme(item) if _is_rule(name) and _is_terminal(item) else spelled(*item) for item in items]
        lark.define(names[name], " ".join(parts))
    if not is_recursive:
        whole = f"{names['start']} {gap}"
        return lark.until(whole, delimiter) if delimiter else lark.terminal(f'"\\"" {whole} "\\""')
    if delimiter:
        return f"{names['start']} {lark.until(gap, delimiter) if gap else lark.text(delimiter)}"
    closer = lark.terminal(f'{gap} "\\""')
    return f'"\\"" {names["start"]} {closer}'


def _is_rule(name: str) -> bool:
    return name != name.upper()


def _is_terminal(item: _Item) -> bool:
    return item[0] == "regex" or (item[0] == "name" and not _is_rule(item[1]))


def _may_run_on(items: list[_Item], definitions: dict[str, list[_Item]], characters: str) -> bool:
    """Whether a terminal may be whole, and yet go on with one of `characters`. It errs towards yes."""
    flat = list(_flattened(items, definitions))
    is_open = _OPEN_END.search("".join(text for _, text in flat))
    return bool(is_open) and any(kind == "regex" and may_hold(text, characters) for kind, text in flat)


def _flattened(items: list[_Item], definitions: dict[str, list[_Item]]) -> Iterator[_Item]:
    """The items of a terminal and of those that it uses, each terminal once."""
    waiting, seen = items[::-1], set()
    while waiting:
        kind, text = item = waiting.pop()
        if kind != "name":
            yield item
        elif text not in seen:
            seen.add(text)
            waiting += definitions[text][::-1]


def _definitions(source: str) -> dict[str, list[_Item]]:
    """Each rule and terminal as a list of items, in which every string has become a regex."""
    definitions: dict[str, list[_Item]] = {}
    items: list[_Item] = []
    for found in _TOKEN.finditer(source):
        if found["head"]:
            items = definitions[found["defined"]] = []
        elif found["ignore"]:
            items = definitions.setdefault(_IGNORED, [])
            items += [("mark", "|")] * bool(items)
        elif imported := found["common"] or found["several"]:
            for name in re.findall(r"\w+", imported):
                item = ("regex", _COMMON[name]) if name in _COMMON else ("common", name)
                definitions[found["alias"] or name] = [item]
        elif found["low"]:
            items.append(("regex", f"[{_escaped(found['low'])}-{_escaped(found['high'])}]"))
        elif found["string"]:
            items.append(("regex", f"(?{found['folded']}:{_escaped(found['string'])})"))
        elif found["regex"]:
            items.append(("regex", f"(?{found['flags']}:{found['regex']})"))
        elif found["name"] or found["mark"]:
            items.append(("name" if found["name"] else "mark", found[0]))
        elif found["unknown"]:
            raise SchemaError(f"its grammar has {found[0]!r}, which cannot be followed inside a string")
    return definitions


def _escaped(string: str) -> str:
    """A regex for a string of Lark's."""
    try:
        text = json.loads(re.sub(r"\\(?:x(..)|.)", _as_json_escape, string), strict=False)
    except ValueError:
        raise SchemaError(f"its grammar has a bad escape in {string}") from None
    return "".join(c if c.isalnum() else f"\\x{{{ord(c):x}}}" for c in text)


def _as_json_escape(found: re.Match[str]) -> str:
    return f"\\u00{found[1]}" if found[1] else found[0]
