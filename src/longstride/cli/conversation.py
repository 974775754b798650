"""A chat's turns and its commands."""

import re
from collections.abc import Generator, Iterable
from contextlib import closing
from typing import TYPE_CHECKING, Any

from longstride.cli.answer import Answer
from longstride.cli.pictures import read_picture, typed_paths, user_message
from longstride.cli.responder import Messages, Responder, Update
from longstride.cli.terminal import DIM, note
from longstride.errors import GenerationError, RequestError

if TYPE_CHECKING:
    from longstride.cli.editor import Editor

_COMMANDS = {
    "/image": "With a FILE, add that picture to the next message. Alone, take back those added",
    "/clear": "Start afresh, with the same system prompt",
    "/trim": "Forget the older half of the conversation",
    "/help": "Show this list",
    "/exit": "Leave, as Ctrl-D does",
}
_KEYS = {"Alt-Enter": "Start a new line", "Up": "Bring back a message", "Ctrl-C": "Stop the answer"}
_MAKE_ROOM = "/trim forgets the older half of the conversation, and /clear all of it."


class Conversation:
    def __init__(
        self, responder: Responder, opening: Messages, *, constrained: bool, show_drafts: bool
    ) -> None:
        """`opening` has the messages that are never forgotten."""
        self._responder, self._opening = responder, opening
        self._constrained, self._show_drafts = constrained, show_drafts
        self._exchanges: list[tuple[dict[str, Any], dict[str, str]]] = []
        self.pictures: list[str] = []  # for the next message

    def converse(self, editor: "Editor") -> None:
        """Answers typed messages until the person leaves. A failed turn does not end the chat."""
        note(f"{self._responder.name}, with a context of {self._responder.context} tokens.", DIM)
        note("Ctrl-C stops an answer, Ctrl-D leaves, and /help lists the rest.", DIM)
        editor.introduce()
        while True:
            try:
                if not self._take_typed(editor):
                    return
            except KeyboardInterrupt:  # a second one, during the reply to the first
                pass

    def follow(self, lines: Iterable[str]) -> None:
        """Answers piped lines. A failure ends the chat, since later lines may count on that answer."""
        for line in lines:
            if not self._take(line):
                return

    def _take_typed(self, editor: "Editor") -> bool:
        if (text := editor.read()) is None:
            return False
        try:
            if re.fullmatch("/[a-z]+", text) and text not in _COMMANDS:
                note(f"There is no command {text}: see /help. A space before it makes it a message.")
                return True
            return self._take(text)
        except KeyboardInterrupt:
            note("Stopped.", DIM)
        except (RequestError, GenerationError) as error:
            note(f"{error}\nThe conversation is as it was, and Up brings your message back.")
            if isinstance(error, RequestError) and error.param == "prompt" and self._exchanges:
                note(_MAKE_ROOM)
            if self.pictures:
                note(f"Pictures for the next message: {len(self.pictures)}. /image alone takes them back.")
        return True

    def _take(self, text: str) -> bool:
        """Obeys a command or answers a message. Returns whether to go on."""
        match text.rstrip():
            case "/exit":
                return False
            case "/help":
                note("\n".join(f"{name:<11}{meaning}" for name, meaning in (_COMMANDS | _KEYS).items()))
            case "/image":
                self._set_pictures([])
            case command if command.startswith("/image "):
                paths = typed_paths(command.removeprefix("/image ").strip())
                self._set_pictures([*self.pictures, *map(read_picture, paths)])
            case "/clear":
                self.pictures = []
                self._forget(len(self._exchanges))
            case "/trim":
                self._forget((len(self._exchanges) + 1) // 2)
            case "":
                pass
            case _:
                self._answer(text)
        return True

    def _set_pictures(self, pictures: list[str]) -> None:
        self.pictures = pictures
        note(f"Pictures for the next message: {len(pictures)}.", DIM)

    def _forget(self, count: int) -> None:
        note(f"Exchanges forgotten: {count} of {len(self._exchanges)}.", DIM)
        del self._exchanges[:count]

    def _answer(self, text: str) -> None:
        answer = Answer(self._responder, show_drafts=self._show_drafts)
        try:
            with closing(self._request(text)) as updates:
                result = answer.stream(updates, end_line=True)
        except KeyboardInterrupt:
            if answer.text:  # the next message may refer to what the person has read
                self._keep(text, answer)
            raise
        self._keep(text, answer)
        answer.report(result, constrained=self._constrained, seed=False)
        length = result.prompt_tokens + result.tokens
        if result.finish_reason == "length" and length == self._responder.context:
            note(f"The answer stops here because the context of {length} tokens is full.\n{_MAKE_ROOM}")

    def _request(self, text: str) -> Generator[Update, None, None]:
        earlier = [message for exchange in self._exchanges for message in exchange]
        return self._responder.stream([*self._opening, *earlier, user_message(text, self.pictures)])

    def _keep(self, text: str, answer: Answer) -> None:
        reasoning = {"reasoning_content": answer.reasoning} if answer.reasoning else {}
        reply = {"role": "assistant", "content": answer.text, **reasoning}
        self._exchanges.append((user_message(text, self.pictures), reply))
        self.pictures = []
