"""A request's constraint, in one form whichever way it was given."""

import json
from dataclasses import dataclass

from longstride.errors import RequestError
from longstride.sampling.grammar import gbnf
from longstride.sampling.params import SamplingParams
from longstride.text.schemas import for_llguidance

MAX_CONSTRAINT_BYTES = 1 << 20


@dataclass(frozen=True)
class GrammarSource:
    format: str  # as llguidance's `grammar_from` names it
    text: str
    param: str  # the field to blame

    def __post_init__(self) -> None:
        try:
            size = len(self.text.encode())
        except UnicodeEncodeError as error:
            raise RequestError(
                f"{self.param} holds a lone surrogate, which is not text.", self.param
            ) from error
        if size > MAX_CONSTRAINT_BYTES:
            raise RequestError(
                f"{self.param} is {size} bytes long; the limit is {MAX_CONSTRAINT_BYTES}.", self.param
            )


def grammar_source(params: SamplingParams) -> GrammarSource | None:
    if params.json_schema is not None:
        assert isinstance(params.json_schema, dict)
        schema = for_llguidance(params.json_schema, "json_schema")
        return GrammarSource("json_schema", json.dumps(schema, ensure_ascii=False), "json_schema")
    if params.regex is not None:
        return GrammarSource("regex", params.regex, "regex")
    if params.choice is not None:
        # One lexeme, since the parser limits the alternatives of a rule.
        options = " | ".join(json.dumps(option, ensure_ascii=False) for option in params.choice)
        options = options.replace("\x7f", "\\u007f")  # JSON leaves it bare, and Lark does not allow that
        return GrammarSource("lark", f"start: CHOICE\nCHOICE: {options}", "choice")
    if params.grammar is not None:
        lark = GrammarSource("lark", params.grammar, "grammar")  # its size is checked before it is read
        return GrammarSource("gbnf", gbnf.respell(lark.text), "grammar") if gbnf.is_gbnf(lark.text) else lark
    return None
