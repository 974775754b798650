"""Holds a query's answers to its tools."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from itertools import count
from weakref import WeakKeyDictionary

from longstride.errors import RequestError
from longstride.loading.model import Model
from longstride.sampling import SamplingParams
from longstride.sampling.grammar import GrammarCompiler, GrammarSource, grammar_source
from longstride.text.schemas import SchemaError, refusal
from longstride.text.tools import Generic, Tool

_log = logging.getLogger("longstride")

# A grammar, and the tools as it enforces them. The parser needs those, with their schemas already read.
ToolGrammar = tuple[GrammarSource, list[Tool]]

# An agent sends the same tools with each request, so each model keeps what it made of the last few.
_KNOWN: WeakKeyDictionary[GrammarCompiler, dict[bytes, ToolGrammar]] = WeakKeyDictionary()
_MAX_KNOWN = 16
_MAX_SEARCHES = 4  # for the one tool at fault, each of which takes several compilations
_READING_SECONDS = 5  # of processor time, for all of a request's schemas together


@dataclass(frozen=True)
class ToolUse:
    """The calls that an answer may make."""

    tools: list[Tool]
    required: bool
    parallel: bool


def tool_constraint(model: Model, use: ToolUse, params: SamplingParams) -> ToolGrammar:
    """A grammar that compiles. Only a strict tool or the response format can be refused."""
    schema = None if use.required else params.json_schema
    assert isinstance(schema, dict | None)
    if model.grammars not in _KNOWN and isinstance(model.tool_format, Generic):  # its first tools
        _log.warning(
            "%s has no known tool-call format in its chat template, so the generic one is used.",
            model.name,
        )
    known, key = _KNOWN.setdefault(model.grammars, {}), sha256(repr((use, schema)).encode()).digest()
    if made := known.get(key):
        return made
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

    made = _relaxed_until(compiled, _read_in_time(use.tools))
    if len(known) >= _MAX_KNOWN:
        known.clear()
    known[key] = made
    return made


def _read_in_time(tools: list[Tool]) -> list[Tool]:
    """Reads the tools' schemas, strict and small ones first. Those that come too late are relaxed.

    Even an outline takes time, so a tool is relaxed once more for each time that the limit has passed.
    """
    start, read = time.thread_time(), {}
    for tool in sorted(tools, key=lambda tool: (not tool.strict, len(repr(tool)))):
        for _ in range(int((time.thread_time() - start) / _READING_SECONDS)):
            if tool.strict and not tool.relaxed:
                reason = f"the strict tools' schemas take more than {_READING_SECONDS} seconds to read"
                raise refusal("tools", reason, code="grammar_too_complex")
            tool = tool.relaxed or tool
        with suppress(SchemaError, RecursionError):  # the tool keeps it, for when its grammar is written
            tool.arguments()
        read[tool.name] = tool
    return [read[tool.name] for tool in tools]


def _relaxed_until(
    compiled: Callable[[list[Tool]], GrammarSource | RequestError], tools: list[Tool]
) -> ToolGrammar:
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
    return outcome, tools
