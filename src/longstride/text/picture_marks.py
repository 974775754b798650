"""Carries pictures through a chat template, and through everything that treats a message as one string.

A picture is a secret mark in its message's text. It survives joining and quoting, and no client can forge it.
In the rendered prompt each mark gives way to its picture's tokens, so that the whole is tokenised at once.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from longstride.errors import RequestError
from longstride.text.guard import new_marker
from longstride.text.template import ChatTemplate


class PictureMarks:
    """The pictures of one conversation."""

    def __init__(self, markers: Sequence[str]) -> None:
        """`markers` are the tokens that a template may write for a picture, in their order."""
        self.shown: list[int] = []  # after `expand`: the pictures that are in the prompt, by number
        self._texts: list[str] = []
        self._secret = f"picture{new_marker()}"
        self._mark = re.compile(rf"({self._secret}\d+x)")
        own = "".join(f"(?:{re.escape(marker)})?" for marker in markers)
        self._rendered = re.compile(rf"({own}){self._secret}(\d+)x")

    def add(self, text: str) -> str:
        """Returns the mark for a picture that is written `text`, special tokens and all."""
        self._texts.append(text)
        return f"{self._secret}{len(self._texts) - 1}x"

    def as_parts(
        self, messages: Sequence[Mapping[str, Any]], template: ChatTemplate
    ) -> Sequence[Mapping[str, Any]]:
        """Gives a user's pictures to a template that knows them as parts, which it may space its own way.

        Many would drop or refuse a picture in another role's message, so there it stays in the text.
        """
        if not self._texts or not self._takes_parts(template):
            return messages
        return [
            {**each, "content": self._parts(each["content"])}
            if each["role"] == "user"
            and isinstance(each["content"], str)
            and self._mark.search(each["content"])
            else each
            for each in messages
        ]

    def expand(self, prompt: str) -> str:
        """Replaces each mark, and what the template has written for its picture."""
        if not self._texts:
            return prompt
        self.shown = [int(match[2]) for match in self._rendered.finditer(prompt)]
        return self._rendered.sub(lambda match: self._texts[int(match[2])], prompt)

    def _parts(self, content: str) -> list[dict[str, str]]:
        parts = []
        for text in filter(None, self._mark.split(content)):
            parts += [{"type": "image"}] * bool(self._mark.match(text)) + [{"type": "text", "text": text}]
        return parts

    def _takes_parts(self, template: ChatTemplate) -> bool:
        try:
            probe = [{"role": "user", "content": self._parts(f"{self._secret}0x")}]
            match = self._rendered.search(template.render(probe, None, True, {}, self._secret))
        except RequestError:
            return False
        return bool(match and match[1])
