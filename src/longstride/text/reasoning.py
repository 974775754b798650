"""Where a model's reasoning starts and ends. Its markers are single tokens, so the split is exact."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from longstride.text.tokenizer import Tokenizer

# The opening marker, the label that follows it, and the closing marker.
_STYLES = (("<think>", "", "</think>"), ("<|channel>", "thought", "<channel|>"), ("[THINK]", "", "[/THINK]"))
_PROMPT_TAIL = 8  # tokens: enough for a marker, its label and some line ends


class Phase(Enum):
    UNDECIDED = auto()  # the first token may open reasoning
    REASONING = auto()
    GAP = auto()  # line ends that follow the closing marker belong to neither part
    CONTENT = auto()


@dataclass(frozen=True)
class ReasoningStyle:
    opener: int
    closer: int
    label: str
    line_ends: frozenset[int]

    @classmethod
    def find(cls, tokenizer: Tokenizer) -> "ReasoningStyle | None":
        for opening, label, closing in _STYLES:
            opener, closer = tokenizer.token_id(opening), tokenizer.token_id(closing)
            if opener is not None and closer is not None:
                candidates = {
                    t for text in ("\n", "\n\n") for t in tokenizer.encode(text, add_special_tokens=False)
                }
                line_ends = frozenset(t for t in candidates if tokenizer.token_bytes(t) in (b"\n", b"\n\n"))
                return cls(opener, closer, label, line_ends)
        return None

    def phase_after(self, prompt: Sequence[int], tokenizer: Tokenizer) -> Phase:
        """A template may leave reasoning open, or close it to switch it off."""
        tail = list(prompt[-_PROMPT_TAIL:])
        for at in reversed(range(len(tail))):
            if tail[at] in (self.opener, self.closer) and tokenizer.decode(tail[at + 1 :]).strip() in (
                "",
                self.label,
            ):
                return Phase.REASONING if tail[at] == self.opener else Phase.GAP
        return Phase.UNDECIDED


class ReasoningText:
    """Drops the label and the line ends that frame reasoning, whichever way its text arrives."""

    def __init__(self, label: str) -> None:
        self._heading = label + "\n" if label else ""
        self._held = ""
        self._started = False

    def push(self, text: str) -> str:
        text = self._held + text
        if self._heading:
            if len(text) < len(self._heading) and self._heading.startswith(text):
                self._held = text
                return ""
            text, self._heading = text.removeprefix(self._heading), ""
        if not self._started:
            text = text.lstrip("\n")
            self._started = bool(text)
        shown = text.rstrip("\n")
        self._held = text[len(shown) :]
        return shown
