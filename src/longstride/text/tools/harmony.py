"""gpt-oss's calls. A reply makes one at most, and `text/channels.py` has the messages around it.

 to=functions.weather<|channel|>commentary json<|message|>{"city": "Oslo"}
<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city": "Oslo"}
"""

from collections.abc import Sequence
from typing import Any

from longstride.text.channels import CHANNEL, END, MESSAGE, RECIPIENT, START, Channels
from longstride.text.grammars.lark import Lark
from longstride.text.messages import Marker, Markup
from longstride.text.tokenizer import Tokenizer
from longstride.text.tools.declarations import for_typescript
from longstride.text.tools.format import ToolFormat
from longstride.text.tools.history import Message, Turn, with_text_after_calls
from longstride.text.tools.tool import Tool
from longstride.text.workarounds.lark import either, literal

_CONSTRAIN = "<|constrain|>"
# What may stand between a tool's name and its arguments. The first is how the template writes it.
_AFTER_NAME = [
    f"{channel}{content_type}{MESSAGE}"
    for channel in (f"{CHANNEL}commentary", "")
    for content_type in (" json", f" {_CONSTRAIN}json", f"{_CONSTRAIN}json", "")
]


class Harmony(ToolFormat):
    signs = (f"{START}assistant to=", f"{CHANNEL}commentary")
    markers = (CHANNEL, _CONSTRAIN, MESSAGE)
    opener = RECIPIENT
    lead = "."

    @classmethod
    def fits(cls, tokenizer: Tokenizer) -> bool:
        return super().fits(tokenizer) and Channels.find(tokenizer) is not None

    def kept_tokens(self) -> dict[int, str]:
        """The end of a preamble parts it from any text that follows."""
        end = self._tokenizer.token_id(END)
        return super().kept_tokens() | ({} if end is None else {end: "\n\n"})

    def openings(self, tools: Sequence[Tool]) -> tuple[str, ...]:
        """None: a call has a header of its own, so a recipient inside reasoning is only a mention."""
        return ()

    def _messages(self, turns: list[Turn]) -> list[Message]:
        """The template takes one call a message. It drops a call's text once an answer has followed."""
        answers = [
            at for at, turn in enumerate(turns) if turn.message["role"] == "assistant" and not turn.calls
        ]
        ongoing = answers[-1] + 1 if answers else 0
        messages = []
        for turn in with_text_after_calls(turns[:ongoing]) + turns[ongoing:]:
            if not turn.calls:
                messages.append(turn.message)
                continue
            thinking = turn.message.get("thinking", "")
            if text := turn.message["content"]:  # which the template would show as analysis
                thinking = Markup(
                    thinking, Marker(END), Marker(START), "assistant", _header("commentary"), text
                )
            for call in turn.calls:
                messages.append({"role": "assistant", "thinking": thinking, "tool_calls": [call]})
                messages += turn.results_of(call)
                thinking = ""
        return messages

    def _continued(self, answer_start: str) -> Markup:
        return Markup(_header("final"), answer_start)

    def _declaration(self, tool: Tool) -> dict[str, Any]:
        declaration = tool.declaration()
        return declaration | {"function": for_typescript(declaration["function"])}

    def _heads(self, name: str) -> list[str]:
        return [name + rest for rest in _AFTER_NAME]

    def _head_rule(self, lark: Lark, tool: Tool) -> str:
        return f"{literal(tool.name)} {lark.rule(either(map(lark.text, _AFTER_NAME)))}"


def _header(channel: str) -> Markup:
    return Markup(Marker(CHANNEL), channel, Marker(MESSAGE))
