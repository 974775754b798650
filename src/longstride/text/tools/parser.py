"""Reads a reply as it arrives.

A format reads with ordinary sequential code, in a generator that yields whenever the text runs out.
Where the text was cut therefore cannot change what is read.
"""

import json
import re
from collections.abc import Callable, Collection, Generator
from typing import TypeAlias, TypeVar

from longstride.text.parts import Part, Text, ToolCall, join_parts
from longstride.text.tools.repeats import RepeatFilter

T = TypeVar("T")
Reading: TypeAlias = Generator[None, None, T]
Sink: TypeAlias = Callable[[str], object]

# Templates print Python's names for these, so models have learnt both.
WORDS = {"true": "true", "True": "true", "false": "false", "False": "false", "null": "null", "None": "null"}

_WORD = re.compile(r"[A-Za-z0-9.+-]*")
_INSIDE_STRING = re.compile(r'[^"\\]*')
_INSIDE_SINGLE_QUOTES = re.compile(r"[^'\\]*")
_OUTSIDE_STRING = re.compile(r'[^"{}\[\]]*')


class Reader:
    """A cursor in a reply. It keeps only what may yet be a delimiter, so its cost does not grow."""

    def __init__(self) -> None:
        self.parts: list[Part] = []
        self.ended = False
        self._text = ""
        self._at = self._calls = 0
        self._call: ToolCall | None = None  # the open one
        self._repeats = RepeatFilter()

    def feed(self, text: str) -> None:
        self._text, self._at = self._text[self._at :] + text, 0

    def content(self, text: str) -> None:
        if text:
            self.parts.append(Text(text))

    def begin_call(self, name: str, own_id: str = "") -> None:
        self._calls += 1
        call_id = f"{self._calls}_{own_id}" if own_id else str(self._calls)
        self._call, self._repeats = ToolCall(call_id, name, ""), RepeatFilter()
        self.parts.append(self._call)

    def arguments(self, fragment: str) -> None:
        if self._call and (kept := self._repeats.push(fragment)):
            self.parts.append(ToolCall(self._call.id, self._call.name, kept))

    def end_call(self, *, complete: bool) -> None:
        """Closes the open call, if there is one. One that was cut short leaves its JSON open."""
        if self._call and ((rest := self._repeats.flush()) or complete):
            self.parts.append(ToolCall(self._call.id, self._call.name, rest, complete))
        self._call = None

    def escaped(self, text: str) -> None:
        """Adds `text` to the JSON string that is open in the arguments."""
        self.arguments(json.dumps(text, ensure_ascii=False)[1:-1])

    def peek(self) -> Reading[str]:
        """The next character, or "" at the end."""
        while self._at == len(self._text) and not self.ended:
            yield
        return self._text[self._at : self._at + 1]

    def take(self) -> Reading[str]:
        character = yield from self.peek()
        self._at += len(character)
        return character

    def skip(self, text: str) -> Reading[bool]:
        """Passes as much of `text` as comes next. Says whether that was all of it."""
        for character in text:
            if (yield from self.peek()) != character:
                return False
            self._at += 1
        return True

    def choose(self, options: Collection[str]) -> Reading[str | None]:
        """Passes the option that comes next, or nothing. No option may be a prefix of another."""
        while True:
            options = [o for o in options if o.startswith(self._text[self._at : self._at + len(o)])]
            if options and self._text.startswith(options[0], self._at):
                self._at += len(options[0])
                return options[0]
            if self.ended or not options:
                return None
            yield

    def before(self, delimiter: str, sink: Sink) -> Reading[bool]:
        """Hands over the text before `delimiter`, and stops there. False if the reply ends first."""
        while (stop := self._text.find(delimiter, self._at)) < 0:
            stop = len(self._text)
            if not self.ended:
                starts = range(max(self._at, stop - len(delimiter) + 1), stop)
                stop = next((at for at in starts if delimiter.startswith(self._text[at:])), stop)
            self._hand_over(stop, sink)
            if self.ended:
                return False
            yield
        self._hand_over(stop, sink)
        return True

    def through(self, delimiter: str, sink: Sink) -> Reading[bool]:
        return (yield from self.before(delimiter, sink)) and (yield from self.skip(delimiter))

    def rest_as_content(self) -> Reading[None]:
        while (yield from self.peek()):
            self._hand_over(len(self._text), self.content)

    def word(self) -> Reading[str]:
        """The characters that could make up a number or one of WORDS."""
        pieces: list[str] = []
        yield from self._run(_WORD, pieces.append)
        return "".join(pieces)

    def string(self, delimiter: str, start: str = "") -> Reading[bool]:
        """Copies raw text into the arguments as a JSON string. `start` is what was already read of it."""
        self.arguments('"')
        self.escaped(start)
        if closed := (yield from self.through(delimiter, self.escaped)):
            self.arguments('"')
        return closed

    def quoted(self) -> Reading[bool]:
        """Copies the string that opens here, in double or single quotes, into the arguments as JSON."""
        quote = yield from self.take()
        self.arguments('"')
        while True:
            yield from self._run(_INSIDE_STRING if quote == '"' else _INSIDE_SINGLE_QUOTES, self.escaped)
            if (yield from self.take()) == quote:
                self.arguments('"')
                return True
            if not (escaped := (yield from self.take())):
                return False
            self.arguments("'" if escaped == "'" else f"\\{escaped}")

    def json(self) -> Reading[bool]:
        """Copies a JSON object or array into the arguments."""
        if (yield from self.peek()) not in ("{", "["):
            return False
        depth, quoted = 0, False
        while character := (yield from self.take()):
            self.arguments(character)
            if character == "\\":
                self.arguments((yield from self.take()))
            quoted ^= character == '"'
            depth += (character in "{[") - (character in "}]")
            if depth == 0:
                return True
            yield from self._run(_INSIDE_STRING if quoted else _OUTSIDE_STRING, self.arguments)
        return False

    def _run(self, characters: re.Pattern[str], sink: Sink) -> Reading[None]:
        while (yield from self.peek()) and (run := characters.match(self._text, self._at)) and run[0]:
            self._hand_over(run.end(), sink)

    def _hand_over(self, stop: int, sink: Sink) -> None:
        sink(self._text[self._at : stop])
        self._at = stop


class ToolParser:
    """Splits one reply into content and calls. No text makes it raise."""

    def __init__(self, read: Callable[[Reader], Reading[None]]) -> None:
        self._reader = Reader()
        self._reading = read(self._reader)

    def push(self, text: str) -> list[Part]:
        """The new text and calls. A call's id is its number, from 1, then `_` and any id that it had."""
        self._reader.feed(text)
        next(self._reading, None)
        parts, self._reader.parts = self._reader.parts, []
        return join_parts(parts)

    def flush(self) -> list[Part]:
        """Gives what was held back, once no text will follow. A call cut off in its name is text."""
        self._reader.ended = True
        return self.push("")
