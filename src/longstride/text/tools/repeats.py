"""Drops an argument that a call has already given.

A grammar cannot rule that out for keys that the schema does not list, nor quite for a tool with very many.
"""

import re

_PIECE = re.compile(r'[^"\\{}\[\],]+|.', re.DOTALL)


class RepeatFilter:
    """Passes on the JSON of one call's arguments as it arrives. It holds each key back until it is whole."""

    def __init__(self) -> None:
        self._seen: set[str] = set()
        self._key: list[str] | None = None  # with the comma before it
        self._depth = 0
        self._in_string = self._in_escape = self._dropping = False

    def push(self, fragment: str) -> str:
        kept = []
        for piece in _PIECE.findall(fragment):
            closes_string = piece == '"' and self._in_string and not self._in_escape
            if self._in_string:
                self._in_string, self._in_escape = not closes_string, piece == "\\" and not self._in_escape
            else:
                self._in_string = piece == '"'
                self._depth += (piece in ("{", "[")) - (piece in ("}", "]"))
                if self._depth == 0 or (self._depth == 1 and piece in ("{", ",")):
                    kept.append(self.flush() + piece * (piece != ","))
                    self._key, self._dropping = [piece * (piece == ",")] if self._depth else None, False
                    continue
            if self._key is None:
                kept.append("" if self._dropping else piece)
                continue
            self._key.append(piece)
            if closes_string:
                text = self.flush()
                self._dropping = (key := text.lstrip(", ")) in self._seen
                self._seen.add(key)
                kept.append("" if self._dropping else text)
        return "".join(kept)

    def flush(self) -> str:
        """Gives the start of a key, at the end of a call that was cut short."""
        text, self._key = "".join(self._key or ()), None
        return text
