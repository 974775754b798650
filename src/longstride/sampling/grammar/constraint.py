"""Follows one answer through its reasoning and its grammar, and says which tokens may come next.

The live constraint sees accepted tokens only, and drafters walk copies. Nothing is ever rolled back, so
grammars that cannot roll back work too, and no guess can leave a trace in an answer.
"""

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from longstride.errors import GenerationError
from longstride.sampling.grammar.compiler import Grammar
from longstride.text.reasoning import Phase, ReasoningStyle
from longstride.text.workarounds.trial import brief

_GAP_TOKENS = 2


class Constraint:
    """One answer's place in its reasoning and its grammar.

    `budget` is the most tokens of reasoning: after them, only the closing marker is allowed.

    A tool call may start inside reasoning, which then ends. The call's opener alone proves nothing, since
    a model may just mention it. So the tokens from the opener on are `held` until they have named a tool,
    which makes them a call, or have gone another way, which leaves them reasoning.
    """

    def __init__(
        self,
        grammar: Grammar | None,
        style: ReasoningStyle | None = None,
        phase: Phase = Phase.CONTENT,
        budget: int | None = None,
    ) -> None:
        self.grammar = grammar
        self.phase = phase
        self.held: tuple[int, ...] = ()  # the last tokens, whose part is not yet known
        self.slow_seconds: float | None = None  # kept by the mask filler
        self._style = style
        self._budget = budget
        self._in_phase = 0  # tokens since it began
        self._is_unclosed = False  # a call ended the reasoning, so its closing marker may yet come
        self._has_ended = False  # at that marker
        self._matcher: LLMatcher | None = None  # copied on first use, so that a queued request holds none

    def copy(self) -> "Constraint":
        other = object.__new__(type(self))  # `copy.copy` takes longer than copying the matcher
        other.__dict__ = self.__dict__.copy()
        other._matcher = self._matcher.deep_copy() if self._matcher else None
        return other

    @property
    def matcher(self) -> LLMatcher | None:
        """The grammar's state, if it has a say in the next token."""
        if self.grammar is None or self.phase is Phase.REASONING:
            return None
        if self._matcher is None:
            self._matcher = self.grammar.matcher.deep_copy()
        return self._matcher

    @property
    def needs_mask(self) -> bool:
        return self.grammar is not None or self._must_close

    @property
    def may_end(self) -> bool:
        """Whether the content so far is whole."""
        matcher = self.matcher
        return (
            self._has_ended
            or self._awaits_closer
            or (matcher.is_accepting() if matcher else not self.grammar)
        )

    @property
    def must_end(self) -> bool:
        is_stopped = self.phase is Phase.CONTENT and self._matcher is not None and self._matcher.is_stopped()
        return self._has_ended or is_stopped

    def accept(self, token: int) -> Phase | None:
        """Moves on. Returns the part that the token belongs to, or None for a marker or the gap.

        Tokens that were `held` before it, and are no longer, are content if it is, and else reasoning.
        """
        style, held = self._style, self.held
        if self._awaits_closer and token in self._markers():
            self.held, self._has_ended = (), True
            return None
        # After a whole call, a line end leads either to another call or to the closing marker.
        is_layout = style is not None and self._awaits_closer and token in style.line_ends
        self.held = (*held, token) if is_layout else ()
        self._in_phase += 1
        if style is not None and self.phase is not Phase.CONTENT:
            if self.phase is Phase.REASONING and token != style.closer:
                return self._reason(held, token)
            if self.phase is Phase.REASONING or (self.phase is Phase.UNDECIDED and token == style.opener):
                self.phase = Phase.GAP if token == style.closer else Phase.REASONING
                self._in_phase = 0
                return None
            if self.phase is Phase.GAP and token in style.line_ends:
                self.phase = Phase.GAP if self._in_phase < _GAP_TOKENS else Phase.CONTENT
                return None
            self.phase = Phase.CONTENT
        self._consume(token)
        return Phase.CONTENT

    def _consume(self, token: int) -> None:
        if matcher := self.matcher:
            matcher.consume_token(token)
            self._check()

    def _reason(self, held: tuple[int, ...], token: int) -> Phase:
        """Takes a token of reasoning, which may start or complete the opening of a call."""
        if self.grammar is None or not (openings := self.grammar.openings):
            return Phase.REASONING
        for tokens in dict.fromkeys([(*held, token), (token,)]):
            text = self.grammar.tokenizer.decode_bytes(list(tokens))
            if text.startswith(openings):
                matcher = self.grammar.matcher.deep_copy()
                if len(tokens) > len(held) and matcher.try_consume_tokens(list(tokens)) == len(tokens):
                    self.phase, self._matcher, self._is_unclosed = Phase.CONTENT, matcher, True
                    break
            elif text[:1] == openings[0][:1] and any(opening.startswith(text) for opening in openings):
                self.held = tokens
                break
        return self.phase

    @property
    def _awaits_closer(self) -> bool:
        """Whether the calls that ended the reasoning are whole, but for a line end after them."""
        return (
            self._is_unclosed
            and self._matcher is not None
            and (bool(self.held) or self._matcher.is_accepting())
        )

    def _check(self) -> None:
        """Raises if the matcher has failed. It would allow only the end of text, like a normal finish."""
        if self._matcher is not None and self._matcher.is_error():
            raise GenerationError(f"The grammar failed: {brief(self._matcher.get_error())}.")

    def finish_mask(self, mask: NDArray[np.int32]) -> None:
        """Completes a mask, in which `matcher`, if there is one, has set the bits of its tokens."""
        self._check()
        words = mask.view(np.uint32)
        if self.phase is Phase.REASONING:
            words[:] = 0 if self._must_close else 0xFFFFFFFF
            for token in self.grammar.tokenizer.eos_tokens if self.grammar else ():
                words[token >> 5] &= ~np.uint32(1 << (token & 31))  # the content is still to come
        for token in self._markers():
            words[token >> 5] |= 1 << (token & 31)

    def allows(self, token: int) -> bool:
        """Whether a drafter may guess `token`. Unlike a mask, it allows other spellings of forced text."""
        if token in self._markers():
            return True
        matcher = self.matcher
        return matcher.validate_tokens([token]) == 1 if matcher else not self._must_close

    def forced_tokens(self) -> list[int]:
        """The tokens that must come next. The mask then holds each of them alone."""
        if self._must_close:
            return list(self._markers())
        matcher = self.matcher
        return (
            matcher.compute_ff_tokens()
            if matcher and not self._markers() and self.phase is Phase.CONTENT
            else []
        )

    @property
    def _must_close(self) -> bool:
        return self.phase is Phase.REASONING and self._budget is not None and self._in_phase >= self._budget

    def _markers(self) -> tuple[int, ...]:
        """The tokens that are allowed now whatever the grammar says."""
        style = self._style
        if style is not None and self.grammar is not None and self._awaits_closer:
            return (style.closer, *self.grammar.tokenizer.eos_tokens)
        if style is None or self.phase is Phase.CONTENT:
            return ()
        if self.phase is Phase.GAP:
            return tuple(style.line_ends)
        return (style.opener if self.phase is Phase.UNDECIDED else style.closer,)
