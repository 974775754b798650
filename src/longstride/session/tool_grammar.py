"""Holds a query's answers to its tools."""

from dataclasses import dataclass

from longstride.errors import RequestError
from longstride.loading.model import Model
from longstride.sampling import SamplingParams
from longstride.sampling.grammar import GrammarSource, grammar_source
from longstride.text.tools import Tool


@dataclass(frozen=True)
class ToolUse:
    """The calls that an answer may make."""

    tools: list[Tool]
    required: bool
    parallel: bool


def tool_constraint(model: Model, use: ToolUse, params: SamplingParams) -> GrammarSource:
    """Compiles it too, so that a refusal can blame the response format or the one tool at fault."""
    schema = None if use.required else params.json_schema
    assert isinstance(schema, dict | None)
    if schema is not None and (alone := grammar_source(params)):
        model.grammars.compile(alone)

    def written(tools: list[Tool]) -> GrammarSource:
        text = model.tool_format.grammar(
            tools,
            required=use.required,
            parallel=use.parallel,
            spell=model.grammars.marker_token,
            content_schema=schema,
        )
        return GrammarSource("lark", text, "tools", tools[0].name if len(tools) == 1 else None)

    def refusal(tools: list[Tool]) -> RequestError | None:
        try:
            model.grammars.compile(written(tools))
        except RequestError as error:
            return error
        return None

    whole = written(use.tools)
    try:
        model.grammars.compile(whole)
    except RequestError as error:
        if error.code == "grammar_too_complex":  # each further try could run out of time as well
            raise
        suspects = use.tools
        while half := len(suspects) // 2:
            suspects = suspects[:half] if refusal(suspects[:half]) else suspects[half:]
        if (own := refusal(suspects)) is None:
            raise
        raise own from None
    return whole
