"""The base of the formats whose chat templates have no place for calls, or no reliable one."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from longstride.text.messages import Marker, Markup
from longstride.text.tools.format import ToolFormat
from longstride.text.tools.history import Message, Turn


class Inline(ToolFormat):
    """Writes a turn's calls into its text, as the model wrote them."""

    reads: ClassVar[tuple[str, ...]] = ()
    gap = ""  # between a turn's text and its calls
    # The text around reasoning, for a template that looks for it in a turn's text and nowhere else.
    around_reasoning: tuple[str, str] | None = None

    def _messages(self, turns: list[Turn]) -> list[Message]:
        messages = []
        last_user = max((at for at, turn in enumerate(turns) if turn.message["role"] == "user"), default=-1)
        for at, turn in enumerate(turns):
            message = turn.without_calls
            if turn.calls:
                calls = self._written([call["function"] for call in turn.calls])
                message["content"] = Markup(message["content"], self.gap if message["content"] else "", calls)
                if at > last_user:
                    message["content"] = Markup(self._reasoning(message), message["content"])
            messages += [message, *turn.results]
        return messages

    def _reasoning(self, message: Message) -> Markup:
        """The reasoning that led to a call, which the model keeps until the user speaks again."""
        if self.around_reasoning is None or not (text := message.get("reasoning_content")):
            return Markup()
        before, after = self.around_reasoning
        return Markup(Marker(before), text, Marker(after))

    def _written(self, calls: Sequence[Mapping[str, Any]]) -> Markup:
        pieces: list[str | Markup] = []
        for call in calls:
            # Some templates take all that comes before this tag for reasoning, and drop it.
            arguments = self._arguments_text(call["arguments"]).replace("</think>", "\\u003c/think>")
            before = self._marked((self.separator or "") if pieces else self.opener + self.lead)
            pieces += [before, self._head(call["name"]) + arguments, self._marked(self.tail)]
        return Markup(*pieces, self._marked(self.end))

    def _arguments_text(self, arguments: Mapping[str, Any]) -> str:
        return dump(arguments)

    def _marked(self, text: str) -> Markup:
        """The format's own text, in which each marker is to become its token."""
        pieces = re.split(f"({'|'.join(map(re.escape, self.markers))})", text)
        return Markup(*(Marker(piece) if piece in self.markers else piece for piece in pieces))


def with_instructions(messages: list[Message], instructions: Markup) -> list[Message]:
    """The messages, with `instructions` at the end of the system prompt."""
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": instructions}, *messages]
    return [messages[0] | {"content": Markup(messages[0]["content"], "\n\n", instructions)}, *messages[1:]]


def dump(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
