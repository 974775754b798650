"""Respells GBNF, since llguidance's converter misreads some of its escapes, its dot and its rule names."""

import re

_RULE = re.compile(r"^[ \t]*[\w-]+[ \t]*::=", re.MULTILINE)
_PIECE = re.compile(
    r"""\#[^\r\n]* | \{[\d\s,]*
      | (?P<quoted>"(?:\\.|[^"\\])*"?|\[(?:\\.|[^\]\\])*\]?)
      | (?P<dot>\.)
      | (?P<name>[\w-]+)""",
    re.VERBOSE | re.DOTALL,
)
_AWKWARD = re.compile(
    r"\\(?:x(?P<x>[0-9a-fA-F]{2})|u(?P<u>[0-9a-fA-F]{4})|U(?P<U>00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4}))"
    r"|\\(?P<escaped>[^\w\s])|(?P<bare>[\x00-\x1f\x7f&~])"
)


def is_gbnf(text: str) -> bool:
    return _RULE.search(text) is not None


def respell(gbnf: str) -> str:
    # The converter folds case and separators in names, and takes "start" for itself.
    spellings: dict[str, dict[str, int]] = {"start": {"": 0}, "root": {"root": 0}}

    def rewrite(found: re.Match[str]) -> str:
        text = found[0]
        if found["quoted"]:
            return _AWKWARD.sub(_plain_character, text)
        if found["dot"]:
            return "[\\x00-\U0010ffff]"
        if not found["name"]:
            return text
        alike = spellings.setdefault(re.sub("[-_]", "", text).lower(), {})
        place = alike.setdefault(text, len(alike))
        return text if place == 0 and text[0].isalpha() else f"rule{place}-{text}"

    return _PIECE.sub(rewrite, gbnf)


def _plain_character(found: re.Match[str]) -> str:
    """A spelling that means the character itself, in a string and in a class alike."""
    digits = found["x"] or found["u"] or found["U"]
    code = int(digits, 16) if digits else ord(found["escaped"] or found["bare"])
    return f"\\x{code:02x}" if code < 0x80 else chr(code)
