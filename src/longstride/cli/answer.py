"""Writes a streamed answer: exactly as it is to a pipe, and safely to a terminal."""

import sys
import time
from collections import Counter
from collections.abc import Iterable
from typing import TextIO

from longstride.cli.prefill_progress import with_prefill_progress
from longstride.cli.responder import Responder, Totals, Update
from longstride.cli.terminal import DIM, drafter_style, note, styled


class Answer:
    """Writes the text to standard output, and all else to standard error: reasoning only to a terminal."""

    def __init__(self, responder: Responder, *, show_drafts: bool) -> None:
        self.text = self.reasoning = ""  # so far, even if it is interrupted
        self._responder = responder
        self._show_drafts = show_drafts
        self._guessed_by: Counter[str | None] = Counter()
        self._times: list[float] = []  # of the start, the first update and the latest
        self._thinking = False

    def stream(self, updates: Iterable[Update], *, end_line: bool = False) -> Totals:
        """Writes the updates as they come. With `end_line`, a pipe gets a line end after the answer."""
        self._times = [time.perf_counter()]
        try:
            for update in with_prefill_progress(updates, self._responder.prefill_progress):
                if update.sources or len(self._times) == 1:  # a server's totals come by themselves
                    self._times[2:] = [time.perf_counter()]
                self._add(update)
        finally:
            self._end_thinking()
            line_open = self.text != "" and not self.text.endswith("\n")
            has_begun = len(self._times) > 1  # a refusal is no answer, not even an empty one
            if line_open if sys.stdout.isatty() else end_line and has_begun:
                _write(sys.stdout, "\n")
            elif line_open and sys.stderr.isatty():  # a pipe may well end on the same screen
                _write(sys.stderr, "\n")
            if self._show_drafts and self._guessed_by:
                _write(sys.stderr, self._legend() + "\n")
        assert update.totals is not None
        return update.totals

    def report(self, result: Totals, *, constrained: bool, seed: bool = True) -> None:
        if self.reasoning and not self.text and result.finish_reason == "length":
            note("The token limit came while the model was still reasoning, so there is no answer.")
        elif constrained and result.finish_reason == "length":
            note("The answer was cut short by the token limit, so it may not be valid.")
        tokens, (start, first, *last) = result.tokens, self._times
        rate = (tokens - 1) / (last[0] - first) if last else tokens / (first - start)
        note(
            f"{tokens} tokens, {rate:.1f} tokens/s, {tokens / max(result.steps, 1):.2f} tokens per step, "
            f"{first - start:.2f} s to first token" + f", seed {result.seed}" * seed,
            DIM,
        )

    def _add(self, update: Update) -> None:
        self._guessed_by.update(drafter for _, _, drafter in update.sources)
        self.text += update.text
        self.reasoning += update.reasoning
        whole = [(update.text, update.reasoning, None)]
        parts = [
            (text, reasoning, drafter_style(drafter) if drafter else "")
            for text, reasoning, drafter in (update.sources if self._show_drafts else whole)
        ]
        if update.reasoning and sys.stderr.isatty():
            if not self._thinking:
                note("Thinking:", DIM)
                self._thinking = True
            _write(sys.stderr, "".join(styled(sys.stderr, text, DIM, style) for _, text, style in parts))
        if update.text:
            self._end_thinking()
            shown = (styled(sys.stdout, text, style) for text, _, style in parts)
            _write(sys.stdout, "".join(shown) if sys.stdout.isatty() else update.text)

    def _end_thinking(self) -> None:
        if self._thinking:
            self._thinking = False
            note("\n\nAnswer:" if self.text else "", DIM)

    def _legend(self) -> str:
        names = [
            styled(sys.stderr, f"{drafter} {count}", drafter_style(drafter))
            for drafter, count in self._guessed_by.most_common()
            if drafter
        ]
        return "Guessed by: " + ", ".join([*names, f"no drafter {self._guessed_by[None]}"])


def _write(stream: TextIO, text: str) -> None:
    """Writes text to a stream. A pipe gets UTF-8, whatever the locale."""
    stream.buffer.write(text.encode(stream.encoding if stream.isatty() else "utf-8", "replace"))
    stream.buffer.flush()
