"""Follows an answer through Harmony's messages, so that grammars and parsers see their bodies alone."""

from itertools import takewhile

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from longstride.sampling.grammar.compiler import Grammar
from longstride.sampling.grammar.constraint import Constraint
from longstride.text.channels import Channels, Header, Kind
from longstride.text.reasoning import Phase


class ChannelConstraint(Constraint):
    """An answer is at most one analysis, any preambles, and then a final message or a call.

    Between messages only the tokens of `headers` are allowed, with or without a grammar, so no stray header
    can leak into the text. The grammar runs on from one body of content to the next.

    The end of the final message ends the answer, but not before it has `min_tokens`.
    """

    def __init__(
        self,
        grammar: Grammar | None,
        channels: Channels,
        phase: Phase,
        budget: int | None,
        headers: tuple[Header, ...],
        min_tokens: int,
    ) -> None:
        super().__init__(grammar, channels, phase, budget)
        self._channels = channels
        self._tokens_owed = min_tokens
        self._headers = headers  # that may yet open a message
        self._open: tuple[Header, ...] = ()  # those that fit the header being written. Empty in a body
        self._kind: Kind | None = None  # of the last message that has opened
        self._await_header(channels.lead if phase is Phase.GAP else ())

    @property
    def matcher(self) -> LLMatcher | None:
        return None if self._open else super().matcher

    @property
    def needs_mask(self) -> bool:
        return bool(self._open) or super().needs_mask

    def accept(self, token: int) -> Phase | None:
        self._tokens_owed -= 1
        if self._open:
            return self._read_header(token)
        if token != self._channels.closer:
            self._in_phase += 1
            self._consume(token)
            return self.phase
        if self._kind is Kind.FINAL:
            self._has_ended = self._tokens_owed < 0
            return None
        self._await_header(self._channels.lead)
        return Phase.CONTENT if self._kind is Kind.PREAMBLE else None  # which shows as a paragraph break

    def finish_mask(self, mask: NDArray[np.int32]) -> None:
        if self._open:
            mask[:] = 0
        super().finish_mask(mask)

    def allows(self, token: int) -> bool:
        return token in self._markers() if self._open else super().allows(token)

    def forced_tokens(self) -> list[int]:
        if not self._open:
            return super().forced_tokens()
        columns = zip(*(header.tokens[self._in_phase :] for header in self._open), strict=False)
        return [column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)]

    def _await_header(self, lead: tuple[int, ...]) -> None:
        self.phase, self._in_phase = Phase.GAP, 0
        self._open = tuple(header._replace(tokens=lead + header.tokens) for header in self._headers)

    def _read_header(self, token: int) -> Phase | None:
        self._open = tuple(header for header in self._open if header.tokens[self._in_phase] == token)
        self._in_phase += 1
        kind, tokens, shown = self._open[0]
        is_shown = self._in_phase > len(tokens) - shown
        if self._in_phase == len(tokens):
            self._open, self._kind, self._in_phase = (), kind, 0
            self._headers = tuple(header for header in self._headers if header.kind is not Kind.ANALYSIS)
            self.phase = Phase.REASONING if kind is Kind.ANALYSIS else Phase.CONTENT
            for each in tokens[len(tokens) - shown :]:
                self._consume(each)
        return Phase.CONTENT if is_shown else None

    def _markers(self) -> tuple[int, ...]:
        if self._open:
            return tuple(header.tokens[self._in_phase] for header in self._open)
        may_close = self._kind is Kind.ANALYSIS or (self._kind is Kind.PREAMBLE and self.may_end)
        return (self._channels.closer,) if may_close else ()
