"""Turns generated tokens into text, one token at a time."""

import re
from codecs import getincrementaldecoder
from collections.abc import Container, Mapping, Sequence

from longstride.text.messages import mend
from longstride.text.stops import StopMatcher
from longstride.text.tokenizer import Tokenizer

_STAND_IN = re.compile("[\ud800-\udfff]")


class TextStream:
    """One sequence's text. The pieces join to its one-shot decode, cut before the first stop string.

    `starts_text` says that the tokens open a text, as a chat answer does, so a SentencePiece-style
    tokenizer's dummy space is dropped. After a raw prompt that space is real, and is kept.
    Special tokens give no text, but a stop string may spell them. `keep` has a text for each that is shown.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        stop: Sequence[str] = (),
        *,
        starts_text: bool = False,
        keep: Mapping[int, str] | None = None,
    ) -> None:
        self._keep = keep or {}
        self.stopped_by: str | None = None
        self._tokenizer = tokenizer
        self._stand_ins, self._stop_texts = _with_stand_ins(
            [stop] if isinstance(stop, str) else stop, tokenizer, self._keep
        )
        self._stops = StopMatcher(list(self._stop_texts)) if stop else None
        self._strip_space = starts_text and tokenizer.strips_leading_space
        self._decoder = getincrementaldecoder("utf-8")("replace")

    def push(self, token: int, *, may_stop: bool = True) -> str:
        """The text that is now safe to show. A stop completed while `may_stop` is false is ordinary text."""
        if self.stopped_by is not None:
            return ""
        if token in self._keep:
            text = self._decoder.decode(self._keep[token].encode())
        elif self._tokenizer.is_special(token):
            text = self._stand_ins.get(token, "")
        else:
            text = self._decoder.decode(self._tokenizer.token_bytes(token))
        if self._strip_space and self._shown(text):
            self._strip_space = False
            text = text.removeprefix(" ")
        if self._stops is not None:
            text, found = self._stops.push(text, may_stop)
            self.stopped_by = found and self._stop_texts[found]
        return self._shown(text)

    def flush(self) -> str:
        """What was held back, once no token will follow. An unfinished character becomes U+FFFD."""
        if self.stopped_by is not None:
            return ""
        return self._shown(self._stops.flush() if self._stops else "") + self._decoder.decode(b"", final=True)

    def _shown(self, text: str) -> str:
        return _STAND_IN.sub("", text) if self._stand_ins else text


def _with_stand_ins(
    stops: Sequence[str], tokenizer: Tokenizer, keep: Container[int]
) -> tuple[dict[int, str], dict[str, str]]:
    """A character for each special token that the stops spell, and each stop by every way to write it.

    The characters are lone surrogates, which decoded text never holds.
    """
    spelled = tokenizer.encode("\n".join(map(mend, stops)), add_special_tokens=False) if stops else []
    specials = sorted({token for token in spelled if tokenizer.is_special(token) and token not in keep})
    stand_ins = {token: chr(code) for token, code in zip(specials, range(0xD800, 0xE000), strict=False)}
    texts = {stop: stop for stop in stops}
    for stop in stops:
        marked = stop
        for token, character in stand_ins.items():
            marked = marked.replace(tokenizer.token_text(token), character)
        texts[marked] = stop
    return stand_ins, texts
