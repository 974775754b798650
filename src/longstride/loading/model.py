"""A loaded model, and the checks that a request passes before the engine sees it."""

import reprlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from numbers import Integral

from longstride.engine.request import Request
from longstride.errors import RequestError
from longstride.graph import Program
from longstride.sampling import SamplingDefaults, SamplingParams
from longstride.sampling.grammar import GrammarCompiler, GrammarSource, grammar_source
from longstride.sampling.sampler import check_token_ids
from longstride.text import Tokenizer
from longstride.text.reasoning import Phase, ReasoningStyle

BAN = -100.0  # the strongest logit bias


@dataclass(frozen=True)
class DraftModel:
    program: Program
    context: int


@dataclass(frozen=True)
class Model:
    name: str
    program: Program
    tokenizer: Tokenizer
    defaults: SamplingDefaults
    suppressed: list[int]  # tokens that its publisher rules out
    context: int
    context_advice: str  # for errors: how to get a longer one, if the model has more
    grammars: GrammarCompiler
    reasoning_style: ReasoningStyle | None
    draft: DraftModel | None
    head: Program | None  # multi-token prediction, in `program`'s cache

    @property
    def programs(self) -> list[Program]:
        return [
            program for program in (self.program, self.draft and self.draft.program, self.head) if program
        ]

    def request(
        self,
        prompt: Iterable[object],
        params: SamplingParams,
        *,
        starts_text: bool = False,
        cache_salt: str | None = None,
        tool_grammar: GrammarSource | None = None,
        tool_markers: Iterable[str] = (),
    ) -> Request:
        """Checks a prompt of token ids and its parameters, so that the engine meets no bad input.

        Compiling a new grammar can take seconds. `tool_grammar` stands in for the parameters' constraint,
        and `tool_markers` stay in the text even where they are special tokens.
        """
        tokens = [token if type(token) is int else _as_token(token) for token in prompt]
        if not tokens:
            raise RequestError("The prompt is empty.", "prompt")
        params = self.defaults.fill(params)
        if self.suppressed:
            bias = {**dict.fromkeys(self.suppressed, BAN), **(params.logit_bias or {})}
            params = replace(params, logit_bias=bias)
        room = self.context - len(tokens)
        if room < 0:
            raise RequestError(
                f"The prompt has {len(tokens)} tokens, but the context holds {self.context}."
                + self.context_advice,
                "prompt",
            )
        if room == 0 and params.max_tokens != 0:
            raise RequestError(
                f"The prompt has {len(tokens)} tokens, which leaves no room for an answer "
                f"in a context of {self.context}.{self.context_advice}",
                "prompt",
            )
        check_token_ids(tokens, self.program.vocabulary, "prompt")
        assert params.seed is not None
        max_tokens = room if params.max_tokens is None else min(params.max_tokens, room)
        constraint = tool_grammar or grammar_source(params)
        style = self.reasoning_style if starts_text else None
        return Request(
            tokens,
            params,
            params.seed,
            max_tokens,
            starts_text,
            cache_salt,
            grammar=self.grammars.compile(constraint) if constraint else None,
            kept_tokens=frozenset(t for t in map(self.tokenizer.token_id, tool_markers) if t is not None),
            prediction=self._encode_prediction(params.prediction or ""),
            style=style,
            phase=style.phase_after(tokens, self.tokenizer) if style else Phase.CONTENT,
        )

    def _encode_prediction(self, text: str) -> list[int]:
        try:
            tokens = self.tokenizer.encode(text, add_special_tokens=False) if text else []
        except RequestError as error:
            raise RequestError(str(error).replace("prompt", "prediction"), "prediction") from None
        if len(tokens) > self.context:
            raise RequestError(
                f"The prediction has {len(tokens)} tokens, but the context holds {self.context}.",
                "prediction",
            )
        check_token_ids(tokens, self.program.vocabulary, "prediction")
        return tokens


def _as_token(token: object) -> int:
    if isinstance(token, Integral) and not isinstance(token, bool):
        return int(token)
    raise RequestError(f"The prompt holds {reprlib.repr(token)}, which is not a token id.", "prompt")
