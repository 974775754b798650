"""Reads messages from a terminal, with line editing and a private history."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.history import FileHistory, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output

from longstride.cli.terminal import DIM, note


def history_path() -> Path | None:
    """Returns the history file's path, or None for a user with no home, as in some containers."""
    state = Path(os.environ.get("XDG_STATE_HOME", ""))
    try:
        return (state if state.is_absolute() else Path.home() / ".local/state") / "longstride/chat-history-v1"
    except RuntimeError:
        return None


class Editor:
    def __init__(self, history: Path | None) -> None:
        self._history = history
        self._problem: str | None = None
        keys = KeyBindings()
        keys.add("escape", "enter")(_new_line)
        self._session: PromptSession[str] = PromptSession(
            [("bold", ">>> ")],
            prompt_continuation="... ",
            history=_History(history) if history and self._make_private(history) else InMemoryHistory(),
            key_bindings=keys,
            enable_suspend=True,
            output=create_output(always_prefer_tty=True),  # standard output may be a pipe
        )

    def introduce(self) -> None:
        if self._problem:
            note(f"Your messages are not saved. {self._history}: {self._problem}.", DIM)
        elif self._history:
            note(f"Your messages are saved in {self._history}.", DIM)

    def read(self) -> str | None:
        """Reads a message, or returns None after Ctrl-D. Ctrl-C abandons the line."""
        note("")
        try:
            return self._session.prompt()
        except EOFError:
            return None
        except KeyboardInterrupt:
            note("Ctrl-D leaves.", DIM)
            return ""

    def _make_private(self, path: Path) -> bool:
        try:
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            if path.exists() and not path.is_file():  # such as a link to /dev/null, whose mode is not ours
                self._problem = "Not a regular file"
            else:
                path.touch(0o600)
                path.chmod(0o600)
        except OSError as error:
            self._problem = error.strerror
        return self._problem is None


class _History(FileHistory):
    """A history file that does not end the chat when it cannot be read or saved."""

    def load_history_strings(self) -> Iterable[str]:
        with suppress(OSError):
            yield from super().load_history_strings()

    def store_string(self, string: str) -> None:
        with suppress(OSError, UnicodeError):
            Path(os.fsdecode(self.filename)).touch(0o600)  # in case it has been deleted since
            super().store_string(string)


def _new_line(event: KeyPressEvent) -> None:
    event.current_buffer.insert_text("\n")
