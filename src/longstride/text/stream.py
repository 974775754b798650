"""Turns generated tokens into text, one token at a time."""

from codecs import getincrementaldecoder
from collections.abc import Container, Sequence

from longstride.text.stops import StopMatcher
from longstride.text.tokenizer import Tokenizer


class TextStream:
    """One sequence's text. The pieces join to its one-shot decode, cut before the first stop string.

    `starts_text` says that the tokens open a text, as a chat answer does, so a SentencePiece-style
    tokenizer's dummy space is dropped. After a raw prompt that space is real, and is kept.
    Special tokens give no text, except those in `keep`.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        stop: Sequence[str] = (),
        *,
        starts_text: bool = False,
        keep: Container[int | None] = (),
    ) -> None:
        self._keep = keep
        self.stopped_by: str | None = None
        self._tokenizer = tokenizer
        self._stops = StopMatcher([stop] if isinstance(stop, str) else stop) if stop else None
        self._strip_space = starts_text and tokenizer.strips_leading_space
        self._decoder = getincrementaldecoder("utf-8")("replace")

    def push(self, token: int, *, may_stop: bool = True) -> str:
        """The text that is now safe to show. A stop completed while `may_stop` is false is ordinary text."""
        if self.stopped_by is not None or (self._tokenizer.is_special(token) and token not in self._keep):
            return ""
        text = self._decoder.decode(self._tokenizer.token_bytes(token))
        if self._strip_space and text:
            self._strip_space = False
            text = text.removeprefix(" ")
        if self._stops is not None:
            text, self.stopped_by = self._stops.push(text, may_stop)
        return text

    def flush(self) -> str:
        """What was held back, once no token will follow. An unfinished character becomes U+FFFD."""
        if self.stopped_by is not None:
            return ""
        return (self._stops.flush() if self._stops else "") + self._decoder.decode(b"", final=True)
