"""The base class of tool formats, which builds a grammar and a parser from a format's parts."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, TypeVar

from longstride.text.grammars.lark import Lark, Spell
from longstride.text.grammars.values import Values, json_answer
from longstride.text.messages import Markup
from longstride.text.picture_marks import PictureMarks
from longstride.text.schemas import SchemaError, enforcing
from longstride.text.tokenizer import Tokenizer
from longstride.text.tools.history import Message, Turn, read_turns
from longstride.text.tools.parser import Reader, Reading, ToolParser
from longstride.text.tools.tool import Tool
from longstride.text.workarounds.lark import ANY, either, without

T = TypeVar("T")
ReadArguments = Callable[[Reader], Reading[bool]]
Encode = Callable[..., list[int]]  # takes messages, and then `tools` or other variables of the template


class ToolFormat:
    """How a model family writes tool calls. It holds no state, so one serves all of a model's requests.

    A reply with two calls is laid out as

        content opener lead  head arguments tail  separator  head arguments tail  end

    The grammar and the parser are both built from these parts. Arguments are JSON unless a format says not.
    """

    signs: ClassVar[tuple[str, ...]]  # a template is in this format if its source has all of these
    reads: ClassVar[tuple[str, ...]] = ("tools", "tool_calls")  # and names these, which it is trusted to show
    markers: tuple[str, ...]  # special tokens that must be kept in the text for the parser
    opener: str
    lead = ""
    tail = ""
    separator: str | None = None  # None where a reply holds one call at most
    end = ""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    @classmethod
    def fits(cls, tokenizer: Tokenizer) -> bool:
        """Whether the chat template is written for this format."""
        # Templates write the same text with and without Jinja's escapes.
        source = tokenizer.tool_template_source.replace("\\n", "\n").replace('\\"', '"')
        return all(sign in source for sign in (*cls.signs, *cls.reads))

    def kept_tokens(self) -> dict[int, str]:
        """The special tokens that the parser must see, each with its text."""
        return {token: text for text in self.markers if (token := self._tokenizer.token_id(text)) is not None}

    def encode_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Tool],
        *,
        add_generation_prompt: bool = True,
        template_kwargs: Mapping[str, Any] | None = None,
        answer_start: str = "",
        pictures: PictureMarks | None = None,
    ) -> list[int]:
        """Encodes a conversation in OpenAI's chat shape, with the calls and results in it."""

        def encode(
            shown: list[Message], tools: list[Message] | None = None, **variables: object
        ) -> list[int]:
            return self._tokenizer.encode_chat(
                shown,
                tools=tools,
                add_generation_prompt=add_generation_prompt,
                template_kwargs={**(template_kwargs or {}), **variables},
                answer_start=answer_start and self._continued(answer_start),
                pictures=pictures,
            )

        turns = read_turns(messages)
        has_tools = tools or any(turn.calls for turn in turns)
        return self._encode(encode, self._messages(turns) if has_tools else list(map(dict, messages)), tools)

    def grammar(
        self,
        tools: Sequence[Tool],
        *,
        required: bool,
        parallel: bool,
        spell: Spell,
        content_schema: Mapping[str, Any] | None = None,
    ) -> str:
        """Writes the Lark for the reply after any reasoning. `spell` gives a marker's special token, if any.

        A `required` reply is calls alone. Otherwise it is text and then any calls or, with
        `content_schema`, either that JSON or calls.
        """
        lark = Lark(self.markers, spell)
        options = [_fitted(partial(self._call_rule, lark), tool) for tool in tools]
        call = lark.rule(f"{either(options)} {self._tail_rule(lark)}")
        more = f"({lark.text(self.separator)} {call})*" if parallel and self.separator is not None else ""
        calls = lark.rule(f"{lark.text(self.lead)} {call} {more} {lark.text(self.end)}")
        if required:
            return lark.source(f"{self._opener_rule(lark)} {calls}")
        if content_schema is not None:
            with enforcing("json_schema"):
                content = self._json_content_rule(lark, content_schema)
            return lark.source(f"{content} | {self._opener_rule(lark)} {calls}")
        return lark.source(self._free_rule(lark, calls))

    def parser(self, tools: Sequence[Tool], *, json_answer: bool = False) -> ToolParser:
        """A parser for one reply. Whitespace just before a call is layout, and is dropped.

        A reply that may be a `json_answer` has calls only at its start, since a string could spell one.
        """
        readers = {tool.name: _fitted(self._arguments_reader, tool) for tool in tools}
        calls = {head: (name, read) for name, read in readers.items() for head in self._heads(name)}
        return ToolParser(partial(self._read, calls, json_answer))

    def openings(self, tools: Sequence[Tool]) -> tuple[str, ...]:
        """For each tool, the start of a call, up to the character after its name."""
        heads = {tool.name: self._head(tool.name) for tool in tools}
        ends = {
            name: head.rfind(name) + len(name) + 1 if name in head else None for name, head in heads.items()
        }
        return tuple(self.opener + self.lead + head[: ends[name]] for name, head in heads.items())

    def _encode(self, encode: Encode, messages: list[Message], tools: Sequence[Tool]) -> list[int]:
        return encode(messages, tools=[self._declaration(tool) for tool in tools] or None)

    def _messages(self, turns: list[Turn]) -> list[Message]:
        return [message for turn in turns for message in (turn.message, *turn.results)]

    def _continued(self, answer_start: str) -> str | Markup:
        """What follows the generation prompt, when the model is to continue an answer."""
        return answer_start

    def _declaration(self, tool: Tool) -> dict[str, Any]:
        return tool.declaration()

    def _head(self, name: str) -> str:
        """The text that names a call's tool. No tool's head may be a prefix of another's."""
        return f'{{"name": {json.dumps(name, ensure_ascii=False)}, "arguments": '

    def _heads(self, name: str) -> list[str]:
        """Every way to write the head."""
        return [self._head(name)]

    def _call_rule(self, lark: Lark, tool: Tool) -> str:
        return f"{self._head_rule(lark, tool)} {self._arguments_rule(lark, tool)}"

    def _opener_rule(self, lark: Lark) -> str:
        return lark.text(self.opener)

    def _head_rule(self, lark: Lark, tool: Tool) -> str:
        return lark.text(self._head(tool.name))

    def _arguments_rule(self, lark: Lark, tool: Tool) -> str:
        return Values(lark, strict=tool.strict).value(tool.arguments())

    def _tail_rule(self, lark: Lark) -> str:
        return lark.text(self.tail)

    def _free_rule(self, lark: Lark, calls: str) -> str:
        # Even where the opener is a special token, the parser could not tell it from its spelling.
        return f"{lark.terminal(without(ANY, self.opener))} | {lark.until(ANY, self.opener)} {calls}"

    def _json_content_rule(self, lark: Lark, schema: Mapping[str, Any]) -> str:
        return json_answer(lark, schema)

    def _read(
        self, calls: dict[str, tuple[str, ReadArguments]], only_first: bool, reader: Reader
    ) -> Reading[None]:
        first = {self.opener + self.lead + head: call for head, call in calls.items()}
        later = {} if self.separator is None else {self.separator + h: call for h, call in calls.items()}
        found = yield from self._read_start(reader, first, only_first)
        while found is not None:
            name, read_arguments = first.get(found) or later[found]
            reader.begin_call(name, (yield from self._read_id(reader)))
            reader.end_call(complete=(complete := (yield from read_arguments(reader))))
            if not complete:
                break
            yield from self._read_tail(reader)
            if (found := (yield from reader.choose(later))) is None:
                yield from reader.skip(self.end)
                found = yield from self._read_content(reader, first)
        yield from reader.rest_as_content()

    def _read_start(
        self, reader: Reader, openings: Mapping[str, object], only_first: bool
    ) -> Reading[str | None]:
        """Reads as far as the first call's arguments, and gives its opening. None makes the rest content."""
        return reader.choose(openings) if only_first else self._read_content(reader, openings)

    def _read_content(self, reader: Reader, openings: Mapping[str, object]) -> Reading[str | None]:
        spaces: list[str] = []

        def show(text: str) -> None:
            if shown := text.rstrip():
                reader.content("".join(spaces) + shown)
                spaces.clear()
            spaces.append(text[len(shown) :])

        while (yield from reader.before(self.opener, show)):
            if found := (yield from reader.choose(openings)):
                return found
            show((yield from reader.take()))
        reader.content("".join(spaces))
        return None

    def _read_id(self, reader: Reader) -> Reading[str]:
        """Reads the id that the model gives a call between its head and its arguments, if it gives one."""
        yield from ()
        return ""

    def _arguments_reader(self, tool: Tool) -> ReadArguments:
        """A function that reads a call's arguments, and says whether they were complete."""
        return Reader.json

    def _read_tail(self, reader: Reader) -> Reading[None]:
        yield from reader.skip(self.tail)


def _fitted(make: Callable[[Tool], T], tool: Tool) -> T:
    """Makes something from a tool's schema, relaxing the tool until that works. A strict one is refused."""
    with enforcing("tools", tool.name):
        while True:
            try:
                return make(tool)
            except (SchemaError, RecursionError):
                if (looser := tool.relaxed) is None:
                    raise
                tool = looser
