"""The source of a request's grammar, in one form whichever way it was given."""

import json
from dataclasses import dataclass
from functools import lru_cache

from longstride.errors import FieldError
from longstride.sampling.params import SamplingParams
from longstride.text.grammars.lark import Lark
from longstride.text.grammars.values import json_answer
from longstride.text.schemas import enforcing, refusal
from longstride.text.workarounds import gbnf
from longstride.text.workarounds.lark import literal

MAX_GRAMMAR_BYTES = 1 << 20


@dataclass(frozen=True)
class GrammarSource:
    format: str  # as llguidance's `grammar_from` names it
    text: str
    param: str  # the field to blame
    tool: str | None = None  # the tool to blame, if the grammar is for one alone
    openings: tuple[str, ...] = ()  # texts that start a tool call, even inside reasoning

    def __post_init__(self) -> None:
        try:
            size = len(self.text.encode())
        except UnicodeEncodeError as error:
            raise FieldError("", self.param, " holds a lone surrogate, which is not text.") from error
        if size > MAX_GRAMMAR_BYTES:
            reason = f"its grammar is {size} bytes long; the limit is {MAX_GRAMMAR_BYTES}"
            raise self.refusal(reason, "grammar_too_complex")

    def refusal(self, reason: str, code: str | None = None) -> FieldError:
        return refusal(self.param, reason, self.tool, code)


def grammar_source(params: SamplingParams) -> GrammarSource | None:
    if params.json_schema is not None:
        assert isinstance(params.json_schema, dict)
        return _schema_source(json.dumps(params.json_schema))
    if params.regex is not None:
        return GrammarSource("regex", params.regex, "regex")
    if params.choice is not None:
        # One lexeme, since the parser limits the alternatives of a rule.
        options = " | ".join(map(literal, params.choice))
        return GrammarSource("lark", f"start: CHOICE\nCHOICE: {options}", "choice")
    if params.grammar is not None:
        lark = GrammarSource("lark", params.grammar, "grammar")  # its size is checked before it is read
        return GrammarSource("gbnf", gbnf.respell(lark.text), "grammar") if gbnf.is_gbnf(lark.text) else lark
    return None


@lru_cache(16)  # a batch job gives one schema with each of its rows
def _schema_source(schema: str) -> GrammarSource:
    lark = Lark()
    with enforcing("json_schema"):
        start = json_answer(lark, json.loads(schema))
    return GrammarSource("lark", lark.source(start), "json_schema")
