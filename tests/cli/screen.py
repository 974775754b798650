"""The command on a pseudo-terminal of its own, so that Ctrl-C and Ctrl-D act as they do for a person."""

import os
import re
import select
import subprocess
import termios
import time

from tests.server.harness import patched

_TIMEOUT = 60
_ESCAPE = re.compile(r"\x1b\[[0-9;?<>=]*[ $]?[A-Za-z]")
# Unlike a preexec_fn, this is safe in a test process that has threads.
_TAKE_TERMINAL = "import fcntl, termios; fcntl.ioctl(0, termios.TIOCSCTTY, 0)"


def unstyled(text):
    return _ESCAPE.sub("", text).replace("\r", "")


class Screen:
    def __init__(self, *arguments, env=None, stdout=None, patch=""):
        self._master, terminal = os.openpty()
        termios.tcsetwinsize(terminal, (24, 80))
        inherited = {k: v for k, v in os.environ.items() if k not in ("NO_COLOR", "LONGSTRIDE_API_KEY")}
        usual = {"TERM": "xterm-256color", "PYTHONUTF8": "1", "PROMPT_TOOLKIT_NO_CPR": "1"}
        self.process = subprocess.Popen(
            [*patched(_TAKE_TERMINAL, patch), *map(str, arguments)],
            stdin=terminal,
            stdout=stdout or terminal,
            stderr=terminal,
            env=inherited | usual | {name: str(value) for name, value in (env or {}).items()},
            start_new_session=True,
        )
        os.close(terminal)
        self._unread = b""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        os.close(self._master)
        with self.process:
            self.process.kill()

    def type(self, keys):
        os.write(self._master, keys.encode())

    def until(self, text):
        """All that was written, escapes included, up to the next `text`."""
        deadline = time.monotonic() + _TIMEOUT
        while text.encode() not in self._unread:
            assert self._read(deadline), f"no {text!r} in {self._unread[-2000:]}"
        before, found, self._unread = self._unread.partition(text.encode())
        return (before + found).decode()

    def finish(self):
        """The exit code, and the rest of what was written."""
        deadline = time.monotonic() + _TIMEOUT
        while self._read(deadline):
            pass
        return self.process.wait(_TIMEOUT), self._unread.decode()

    def _read(self, deadline):
        if not select.select([self._master], [], [], max(deadline - time.monotonic(), 0))[0]:
            return False
        try:
            data = os.read(self._master, 1 << 16)
        except OSError:  # Linux's way to say that the other side has closed
            return False
        self._unread += data
        return bool(data)
