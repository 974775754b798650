"""Holds a query's answers to its tools."""

from collections.abc import Callable
from dataclasses import dataclass
from hashlib import sha256
from itertools import count
from weakref import WeakKeyDictionary

from longstride.errors import RequestError
from longstride.loading.model import Model
from longstride.sampling import SamplingParams
from longstride.sampling.grammar import GrammarCompiler, GrammarSource, grammar_source
from longstride.text.tools import Tool

# An agent sends the same tools with each request, so each model keeps what it made of the last few.
_KNOWN: WeakKeyDictionary[GrammarCompiler, dict[bytes, GrammarSource]] = WeakKeyDictionary()
_MAX_KNOWN = 16
_MAX_SEARCHES = 4  # for the one tool at fault, each of which takes several compilations


@dataclass(frozen=True)
class ToolUse:
    """The calls that an answer may make."""

    tools: list[Tool]
    required: bool
    parallel: bool


def tool_constraint(model: Model, use: ToolUse, params: SamplingParams) -> GrammarSource:
    """The source of a grammar that compiles. Only a strict tool or the response format can be refused."""
    schema = None if use.required else params.json_schema
    assert isinstance(schema, dict | None)
    known, key = _KNOWN.setdefault(model.grammars, {}), sha256(repr((use, schema)).encode()).digest()
    if source := known.get(key):
        return source
    if schema is not None and (alone := grammar_source(params)):
        model.grammars.compile(alone)  # so that its faults are not blamed on the tools

    def compiled(tools: list[Tool]) -> GrammarSource | RequestError:
        form, spell = model.tool_format, model.grammars.marker_token
        text = form.grammar(
            tools, required=use.required, parallel=use.parallel, spell=spell, content_schema=schema
        )
        try:
            source = GrammarSource(
                "lark", text, "tools", None if tools[1:] else tools[0].name, form.openings(tools)
            )
            model.grammars.compile(source)
        except RequestError as error:
            return error
        return source

    source = _relaxed_until(compiled, use.tools)
    if len(known) >= _MAX_KNOWN:
        known.clear()
    known[key] = source
    return source


def _relaxed_until(
    compiled: Callable[[list[Tool]], GrammarSource | RequestError], tools: list[Tool]
) -> GrammarSource:
    """Relaxes the tools that seem to be at fault, more of them at each try, until the grammar compiles."""
    tries = count()
    while isinstance(outcome := compiled(tools), RequestError):
        attempt, suspects = next(tries), [tool for tool in tools if tool.relaxed]
        if outcome.code == "grammar_too_complex":  # a search could run out of time at each step
            suspects = sorted(suspects, key=lambda tool: -len(repr(tool)))[: 4**attempt]
        elif attempt < _MAX_SEARCHES or not suspects:
            found = tools
            while half := len(found) // 2:
                found = found[:half] if isinstance(compiled(found[:half]), RequestError) else found[half:]
            if isinstance(own := compiled(found), RequestError):
                outcome, suspects = own, [tool for tool in found if tool.relaxed]
        if not suspects:
            raise outcome
        names = {tool.name for tool in suspects}
        tools = [(tool.name in names and tool.relaxed) or tool for tool in tools]
    return outcome
