"""A request's tools become one grammar. Only a strict tool can fail it, and it may start in reasoning."""

import random
from types import SimpleNamespace

import pytest

from longstride import RequestError, SamplingParams
from longstride.sampling.grammar import compiler, source
from longstride.session import tool_grammar
from longstride.session.prompt import make_request
from longstride.session.tool_grammar import ToolUse, tool_constraint
from longstride.speculation.drafters.grammar import GrammarDrafter
from longstride.text.tools import InputFormat, Tool, tool
from tests.support.drafters import RandomTrees, RightFor
from tests.support.engine import Recorded, Rig, load
from tests.support.grammars import record
from tests.support.models import chain, scripted_model

TIDES = Tool("tides", None, record(port={"enum": ["Brest"]}))


def grammar(model, *tools):
    return tool_constraint(model, ToolUse(list(tools), required=True, parallel=False), SamplingParams())[
        0
    ].text


def test_a_tool_that_does_not_compile_is_relaxed_alone_and_once(model, monkeypatch):
    broken = Tool("edit", input_format=InputFormat("lark", "start: /a{2,1}/"))
    text = grammar(model, TIDES, broken, Tool("now"))
    assert "Brest" in text and "edit" in text and "{2,1}" not in text
    monkeypatch.setattr(compiler, "_survives_trial", None)
    assert grammar(model, TIDES, broken, Tool("now")) == text


def test_the_largest_tools_are_relaxed_to_fit_the_limit(model, monkeypatch):
    monkeypatch.setattr(source, "MAX_GRAMMAR_BYTES", 2000)
    schema = record(city={"enum": [f"city {n}" for n in range(300)]})
    text = grammar(model, TIDES, Tool("find", None, schema))
    assert "Brest" in text and "city" in text and "city 7" not in text
    with pytest.raises(RequestError, match="the limit is") as caught:
        grammar(model, TIDES, Tool("find", None, schema, strict=True))
    assert caught.value.code == "grammar_too_complex"


def test_one_limit_holds_for_reading_all_the_schemas(model, monkeypatch):
    """The clock moves by 2 seconds for each schema that is read."""
    read, read_schema = [], tool.read_schema
    monkeypatch.setattr(tool, "read_schema", lambda s, **options: read.append(s) or read_schema(s, **options))
    monkeypatch.setattr(tool_grammar, "time", SimpleNamespace(thread_time=lambda: 2 * len(read)))
    schemas = [record(**{f"key{n}": {"const": f"value{n}"}}) for n in range(8)]
    text = grammar(model, *(Tool(f"tool{n}", None, schema) for n, schema in enumerate(schemas)))
    assert [text.count(word) for word in ("value", "key")] == [3, 5] and "tool7" in text
    with pytest.raises(RequestError, match="more than 5 seconds to read") as caught:
        grammar(model, *(Tool(f"tool{n}", None, schema, strict=True) for n, schema in enumerate(schemas)))
    assert caught.value.code == "grammar_too_complex"


def test_the_parser_gets_the_tools_that_the_grammar_enforces(model, monkeypatch):
    def parsed_with():
        use = ToolUse([Tool("edit", input_format=InputFormat("lark", "start: /b{2,1}/"))], True, False)
        return make_request(model, [1], SamplingParams(), use=use).tools[0]

    assert parsed_with().input_format.syntax == "text"
    assert parsed_with() is parsed_with()  # so an agent's next request reads no schema again


OPEN, CLOSE, THOUGHT = "<tool_call>", "</tool_call>", "Let me see."
HEAD = '\n{"name": "tides", "'
START = chain("<think>", THOUGHT, OPEN)
CALL = START | chain(OPEN, HEAD) | chain("\n", CLOSE)
END = "<|im_end|>"
SCRIPTS = {
    "ends": (CALL | {CLOSE: {END: 0.9, "</think>": 0.1}}, THOUGHT, "", 1),
    "closes": (CALL | chain(CLOSE, "</think>", "Done."), THOUGHT, "", 1),
    "closes on a new line": (
        START | chain(OPEN, HEAD) | {CLOSE: "\n", "\n": {"</think>": 0.6, CLOSE: 0.3, OPEN: 0.1}},
        THOUGHT, "", 1,
    ),
    "mentions": (START | chain(OPEN, " tags.", "</think>", "Done."), f"{THOUGHT}{OPEN} tags.", "Done.", 0),
    "names no tool": (
        START | chain(OPEN, '\n{"name": "', 'x"', "</think>", "Done."),
        f'{THOUGHT}{OPEN}\n{{"name": "x"', "Done.", 0,
    ),
    "closes at once": (START | chain(OPEN, "</think>", "Done."), THOUGHT + OPEN, "Done.", 0),
}  # fmt: skip


def answer(model, *drafters, truth=(), max_tokens=80):
    params = SamplingParams(seed=0, temperature=0, max_tokens=max_tokens)
    use = ToolUse([TIDES], required=False, parallel=True)
    request = make_request(model, model.tokenizer.encode("?<think>"), params, starts_text=True, use=use)
    rig, sequence = Rig(model, *drafters), Recorded(model, request, 0, list(truth))
    rig.engine.add(sequence)
    rig.finish()
    return sequence.completion


@pytest.mark.parametrize("case", SCRIPTS)
def test_a_call_inside_reasoning_is_a_call_and_a_mention_is_not(tmp_path, case):
    script, reasoning, text, calls = SCRIPTS[case]
    model = load(scripted_model(tmp_path, {CLOSE: END, "</think>": END} | script), weights="bf16")
    done = answer(model)
    assert (done.reasoning, done.text, done.finish_reason) == (
        reasoning,
        text,
        "tool_calls" if calls else "stop",
    )
    assert [(call.name, call.arguments) for call in done.tool_calls] == [("tides", {"port": "Brest"})] * calls
    drafted = answer(
        model, RightFor(8), RandomTrees(random.Random(0)), GrammarDrafter(), truth=done.token_ids
    )
    assert (drafted.token_ids, drafted.parts) == (done.token_ids, done.parts)
    assert answer(model, max_tokens=2).reasoning == THOUGHT + OPEN  # nothing that was held is lost
