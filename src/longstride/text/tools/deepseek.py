"""DeepSeek-R1 and its distills. Each call is a name and a block of JSON, between markers.

<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>weather
```json
{"city": "Oslo"}
```<｜tool▁call▁end｜><｜tool▁calls▁end｜>
"""  # noqa: RUF002 (the markers have these bars)

from collections.abc import Sequence

from longstride.text.messages import Markup
from longstride.text.tools.format import Encode
from longstride.text.tools.history import Message
from longstride.text.tools.inline import Inline, dump, with_instructions
from longstride.text.tools.tool import Tool

_CALLS, _CALLS_END = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
_CALL, _NAME, _CALL_END = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"


class DeepSeek(Inline):
    """Its templates never show the tools, and open only a conversation's first call properly."""

    signs = (_CALLS, _NAME, "```json")
    markers = (_CALLS, _CALLS_END, _CALL, _NAME, _CALL_END)
    opener = _CALLS
    lead = f"{_CALL}function{_NAME}"
    tail = f"\n```{_CALL_END}"
    separator = f"\n{lead}"
    end = _CALLS_END

    def _encode(self, encode: Encode, messages: list[Message], tools: Sequence[Tool]) -> list[int]:
        if not tools:
            return encode(messages)
        listed = "\n".join(dump(tool.declaration()["function"]) for tool in tools)
        instructions = Markup(
            f"You can call these tools:\n{listed}\n\nTo call one, write exactly this form:\n",
            self._written([{"name": "the_tool", "arguments": {"an_argument": "its value"}}]),
            "\nIts result then comes back. If you need no tool, answer in plain text.",
        )
        return encode(with_instructions(messages, instructions))

    def _head(self, name: str) -> str:
        return f"{name}\n```json\n"
