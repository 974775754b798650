"""Harmony, in which gpt-oss answers with a run of messages, each under a header that names its channel.

    <|channel|>analysis<|message|>Reasoning.<|end|>
    <|start|>assistant<|channel|>commentary<|message|>A preamble, which is content.<|end|>
    <|start|>assistant<|channel|>final<|message|>The answer.<|return|>

A call is a message with a recipient, who is named before or after the channel. From the recipient on, it is
the business of `tools/harmony.py`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from longstride.text.reasoning import Phase, ReasoningStyle
from longstride.text.tokenizer import Tokenizer

START, CHANNEL, MESSAGE, END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
RECIPIENT = " to=functions"  # the dot that follows is often one token with the start of the name
_STOPS = ("<|return|>", "<|call|>")


class Kind(Enum):
    ANALYSIS = auto()
    PREAMBLE = auto()
    FINAL = auto()
    CALL = auto()


class Header(NamedTuple):
    """The tokens that open one kind of message. The last `shown` of them are part of the content."""

    kind: Kind
    tokens: tuple[int, ...]
    shown: int = 0


@dataclass(frozen=True)
class Channels(ReasoningStyle):
    """The reasoning style of Harmony. Its `closer` ends a message of any kind, and not the answer."""

    lead: tuple[int, ...]  # before each header. A prompt ends with the first
    all_headers: tuple[Header, ...]
    stops: tuple[int, ...]

    @classmethod
    def find(cls, tokenizer: Tokenizer) -> "Channels | None":
        known = all(tokenizer.token_id(text) is not None for text in (START, CHANNEL, MESSAGE, END, *_STOPS))
        if not (known and CHANNEL in tokenizer.tool_template_source):
            return None

        def encode(text: str) -> tuple[int, ...]:
            return tuple(tokenizer.encode(text, add_special_tokens=False))

        recipient = encode(RECIPIENT)
        headers = (
            Header(Kind.ANALYSIS, encode(f"{CHANNEL}analysis{MESSAGE}")),
            Header(Kind.PREAMBLE, encode(f"{CHANNEL}commentary{MESSAGE}")),
            Header(Kind.FINAL, encode(f"{CHANNEL}final{MESSAGE}")),
            Header(Kind.CALL, recipient, len(recipient)),
            Header(Kind.CALL, encode(f"{CHANNEL}commentary") + recipient, len(recipient)),
        )
        lead, stops = encode(f"{START}assistant"), encode("".join(_STOPS))
        return cls(encode(CHANNEL)[0], encode(END)[0], "", frozenset(), lead, headers, stops)

    def phase_after(self, prompt: Sequence[int], tokenizer: Tokenizer) -> Phase:
        """A header comes next. In the gap between two messages, its lead is still to come."""
        return Phase.UNDECIDED if tuple(prompt[-len(self.lead) :]) == self.lead else Phase.GAP

    def headers(self, *, reasoning: bool, calls: bool, text: bool, free: bool) -> tuple[Header, ...]:
        """The headers of the parts that an answer may have. Text in a format is not `free` for a preamble."""
        allowed = {
            Kind.ANALYSIS: reasoning,
            Kind.PREAMBLE: calls and text and free,
            Kind.FINAL: text,
            Kind.CALL: calls,
        }
        return tuple(header for header in self.all_headers if allowed[header.kind])

    def ends(self, listed: Sequence[int]) -> list[int]:
        """Corrects a model's end-of-text tokens. Some files lack a call's end, or list a message's."""
        return [token for token in dict.fromkeys([*listed, *self.stops]) if token != self.closer]


def find_reasoning_style(tokenizer: Tokenizer) -> ReasoningStyle | None:
    """How the model marks its reasoning: with channels, with a pair of markers, or not at all."""
    return Channels.find(tokenizer) or ReasoningStyle.find(tokenizer)
