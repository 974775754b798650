"""What cannot be enforced is refused before it reaches the engine, in one line that names the cause."""

import pytest

from longstride import RequestError, SamplingParams
from longstride.sampling.grammar import compiler
from longstride.session.prompt import make_request
from tests.support.engine import plain
from tests.support.grammars import record


def reference_chain(length):
    links = {f"d{n}": {"$ref": f"#/$defs/d{n + 1}"} for n in range(length)}
    return {"$defs": links | {f"d{length}": {"type": "null"}}, "$ref": "#/$defs/d0"}


def nested(depth, wrap, schema):
    for _ in range(depth):
        schema = wrap(schema)
    return schema


def twice_required(schema):
    """Each level has four ways into the next, so a search with no memory would never end."""
    return {"type": ["object", "object"], "properties": {"a": schema}, "required": ["a", "a"]}


REFUSED = {
    "unknown type": ("json_schema", {"type": "text"}, "'type' at #"),
    "unenforceable keyword": ("json_schema", {"type": "array", "uniqueItems": True}, "uniqueItems"),
    "overlapping oneOf": ("json_schema", {"oneOf": [{"type": "integer"}, {"minimum": 2}]}, "oneOf"),
    "repeatable keys": ("json_schema", {"type": "object", "minProperties": 2}, "minProperties"),
    "path": ("json_schema", record(a={"items": {"contains": {}}}), "'contains' at #/properties/a/items is"),
    "too wide": ("json_schema", {"properties": dict.fromkeys(map(str, range(2001)), True)}, "more than 2000"),
    "contradiction": ("json_schema", {"type": "integer", "minimum": 2, "maximum": 1}, "minimum"),
    "dangling $ref": ("json_schema", {"$ref": "#/$defs/gone"}, "gone"),
    "$ref to another file": ("json_schema", {"$ref": "other.json"}, "other.json"),
    "surrogate": ("json_schema", {"const": "\ud800"}, "surrogate"),
    "huge schema": ("json_schema", {"const": "x" * (1 << 20)}, "the limit is"),
    "deep schema": ("json_schema", nested(300, lambda inner: {"items": inner}, {}), "deep|recursion"),
    "chain of $ref": ("json_schema", reference_chain(5000), "too deep"),
    "optional chain of $ref": (
        "json_schema",
        {"$defs": reference_chain(5000)["$defs"], "properties": {"a": {"$ref": "#/$defs/d0"}}},
        "too deep",
    ),
    "$ref to itself": ("json_schema", {"$ref": "#"}, "without end"),
    "endless object": ("json_schema", record(next={"$ref": "#"}), "without end"),
    "endless array": ("json_schema", {"type": "array", "items": {"$ref": "#"}, "minItems": 1}, "without end"),
    "endless by many ways": ("json_schema", nested(40, twice_required, {"$ref": "#"}), "without end"),
    "unclosed group": ("regex", "(a", "unclosed group"),
    "look-ahead": ("regex", "(?=a)a", "look-around"),
    "empty class": ("regex", r"[^\s\S]", "no text can match"),
    "empty grammar": ("grammar", "", "Empty grammar"),
    "unknown rule": ("grammar", "start: gone", "gone"),
    "unknown GBNF rule": ("grammar", "root ::= gone", "gone"),
    "unclosed GBNF": ("grammar", "root ::= " + "[" * 20_000, "end of input"),
    "huge grammar": ("grammar", f'start: "{"x" * (1 << 20)}"', "the limit is"),
    "endless Lark": ("grammar", 'start: "a" b\nb: ("x" b | start)+ -> more', "without end"),
    "endless GBNF": ("grammar", 'root ::= "a" root', "without end"),
    "chain of rules": (
        "grammar",
        "start: r0\n" + "".join(f"r{n}: r{n + 1}\n" for n in range(30_000)) + 'r30000: "a"',
        "too deep",
    ),
    "deep groups": ("grammar", "start: " + "(" * 5000 + '"a"' + ")" * 5000, "deep"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_refusal_is_one_line_that_names_the_cause(model, case):
    param, value, cause = REFUSED[case]
    with pytest.raises(RequestError, match=cause) as caught:
        make_request(model, [1], SamplingParams(**{param: value}))
    assert caught.value.param == param
    assert len(str(caught.value)) < 500 and "\n" not in str(caught.value)


def test_a_schema_that_would_take_hours_to_compile_is_cut_off(model, monkeypatch):
    monkeypatch.setattr(compiler, "_TRIAL_SECONDS", 1)
    forks = [{"anyOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]} for n in range(40)]
    with pytest.raises(RequestError, match=r"too complex|too large"):
        make_request(model, [1], SamplingParams(json_schema={"type": "object", "allOf": forks}))
    assert plain(model, "hi", choice=["still here"]).text == "still here"
