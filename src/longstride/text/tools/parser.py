"""Reads a reply as it arrives.

A format reads with ordinary sequential code, in a generator that yields whenever the text runs out.
Where the text was cut therefore cannot change what is read.
"""

import json
import re
from collections.abc import Callable, Collection, Generator
from dataclasses import dataclass
from itertools import groupby
from typing import TypeAlias, TypeVar

from longstride.text.tools.repeats import RepeatFilter


@dataclass(frozen=True, slots=True)
class Content:
    text: str


@dataclass(frozen=True, slots=True)
class CallStart:
    name: str


@dataclass(frozen=True, slots=True)
class CallArguments:
    json_fragment: str


@dataclass(frozen=True, slots=True)
class CallEnd:
    """The arguments are complete. A call that was cut short has no end, and its JSON is left open."""


ToolEvent: TypeAlias = Content | CallStart | CallArguments | CallEnd
T = TypeVar("T")
Reading: TypeAlias = Generator[None, None, T]
Sink: TypeAlias = Callable[[str], object]

# Templates print Python's names for these, so models have learnt both.
WORDS = {"true": "true", "True": "true", "false": "false", "False": "false", "null": "null", "None": "null"}

_WORD = re.compile(r"[A-Za-z0-9.+-]*")
_INSIDE_STRING = re.compile(r'[^"\\]*')
_OUTSIDE_STRING = re.compile(r'[^"{}\[\]]*')


class Reader:
    """A cursor in a reply. It keeps only what may yet be a delimiter, so its cost does not grow."""

    def __init__(self) -> None:
        self.events: list[ToolEvent] = []
        self.ended = False
        self._text = ""
        self._at = 0

    def feed(self, text: str) -> None:
        self._text, self._at = self._text[self._at :] + text, 0

    def content(self, text: str) -> None:
        if text:
            self.events.append(Content(text))

    def arguments(self, fragment: str) -> None:
        if fragment:
            self.events.append(CallArguments(fragment))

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
        self._repeats = RepeatFilter()

    def push(self, text: str) -> list[ToolEvent]:
        self._reader.feed(text)
        next(self._reading, None)
        events, self._reader.events = self._reader.events, []
        kept: list[ToolEvent] = []
        for event in join_events(events):
            if isinstance(event, CallArguments):
                kept += _arguments(self._repeats.push(event.json_fragment))
            else:
                kept += [*_arguments(self._repeats.flush()), event]
                self._repeats = RepeatFilter()
        return (
            join_events(kept + _arguments(self._repeats.flush())) if self._reader.ended else join_events(kept)
        )

    def flush(self) -> list[ToolEvent]:
        """Gives what was held back, once no text will follow. A call cut off in its name is content."""
        self._reader.ended = True
        return self.push("")


def _arguments(fragment: str) -> list[ToolEvent]:
    return [CallArguments(fragment)] if fragment else []


def join_events(events: list[ToolEvent]) -> list[ToolEvent]:
    """The same events, with neighbouring pieces of content or of arguments made one."""
    joined: list[ToolEvent] = []
    for kind, run in groupby(events, type):
        if kind is Content:
            joined.append(Content("".join(e.text for e in run if isinstance(e, Content))))
        elif kind is CallArguments:
            joined.append(
                CallArguments("".join(e.json_fragment for e in run if isinstance(e, CallArguments)))
            )
        else:
            joined += run
    return joined
