"""Arguments come in any order, and a schema is enforced as far as it can be."""

import itertools
import json
import random

import pytest

from longstride.errors import RequestError
from longstride.text.tools import InputFormat, Tool

INTEGER, STRING = {"type": "integer"}, {"type": "string"}


def of(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def written(model, pairs):
    """A call of `f` with these (key, value) pairs, in this order, even where the template sorts them."""
    stand_ins = [f"Q{n:04}Q" for n in range(len(pairs))]
    text = model.written(("f", {name: value for name, (_, value) in zip(stand_ins, pairs, strict=True)}))
    for name, (key, _) in zip(stand_ins, pairs, strict=True):
        text = text.replace(name, key)
    return text


def judge(model, schema, **fields):
    tools = [Tool("f", None, schema, **fields)]
    matcher = model.matcher(tools)
    return lambda keys: model.accepts(matcher, written(model, [(key, 1) for key in keys]))


def test_arguments_come_in_any_order_and_once(model):
    accepts = judge(model, of(["b"], a=INTEGER, b=INTEGER, c=INTEGER))
    for keys in (keys for size in range(5) for keys in itertools.product("abc", repeat=size)):
        assert accepts(keys) == ("b" in keys and len(set(keys)) == len(keys)), keys


def test_nested_keys_come_in_any_order_and_no_others(model):
    tools = [Tool("f", None, of(x={"type": "array", "items": of(["Q1"], Q1=INTEGER, Q2=INTEGER)}))]
    matcher, text = model.matcher(tools), model.written(("f", {"x": [{"K1": 1, "K2": 1}]}))
    for first, second in itertools.product(["Q1", "Q2", "Q3"], repeat=2):
        call = text.replace("K1", first).replace("K2", second)
        assert model.accepts(matcher, call) == ({first, second} == {"Q1", "Q2"})


@pytest.mark.parametrize("name", ["generic", "qwen3.5", "gemma"])
@pytest.mark.parametrize(("size", "needed"), [(64, 64), (64, 9), (70, 3), (500, 0), (500, 40)])
def test_many_parameters(named, name, size, needed):
    keys, rng = [f"p{n}" for n in range(size)], random.Random(size)
    required = rng.sample(keys, needed)
    accepts = judge(named(name), of(required, **dict.fromkeys(keys, INTEGER)))
    assert accepts(keys[::-1])
    some = rng.sample(sorted({*required, keys[0], keys[-1]}), len({*required, keys[0], keys[-1]}))
    assert accepts(some)
    assert not any(accepts([*some, key]) for key in {some[-1], *required[:3]})
    assert not any(accepts([key for key in some if key != left]) for left in required[:3])


def test_more_required_parameters_than_bits(named):
    keys = [f"p{n}" for n in range(100)]
    accepts = judge(named("generic"), of(keys, **dict.fromkeys(keys, INTEGER)))
    assert accepts(keys) and accepts(keys[50:] + keys[:50][::-1])
    assert not accepts(keys[:-1]) and not accepts([*keys, keys[-1]])


def test_no_argument_is_returned_twice(model):
    tools = [Tool("f", None, {"type": "object"})]
    text = written(model, [("a", {"a": [1, 2]}), ("b", ',"a": }'), ("a", [{}, "]"]), ("c", 3), ("b", 4)])
    whole = model.events(tools, text)
    assert whole[0].text == json.dumps({"a": {"a": [1, 2]}, "b": ',"a": }', "c": 3})
    assert model.events(tools, *text) == whole


LOOP = {"$ref": "#/properties/x"}
# The schema of one argument, a value that must be allowed, one that must not, and the cause if it is strict.
RELAXED = {
    "look-ahead": (STRING | {"pattern": r"^(?!\.)\w+$", "maxLength": 3}, ".a", "abcd", "'pattern' at"),
    "word boundary": (INTEGER | {"type": ["integer", "string"], "pattern": r"\bv"}, "a", None, "'pattern'"),
    "set": ({"type": "array", "items": INTEGER, "uniqueItems": True}, [1, 1], ["a"], "'uniqueItems'"),
    "key pattern": (
        {"type": "object", "propertyNames": {"pattern": "^A"}, "additionalProperties": INTEGER},
        {"b": 1}, {"A": "a"}, "'propertyNames'",
    ),
    "overlap": ({"oneOf": [of(a=INTEGER), of(b=INTEGER)]}, {}, {"c": 1}, "'oneOf' at #/properties/x has"),
    "not": (INTEGER | {"not": {"const": 1}}, 2, "a", "'not'"),
    "condition": (
        of(a=INTEGER) | {"if": {"required": ["a"]}, "then": of(b=INTEGER)}, {"a": 1, "b": 2}, {"c": 1},
        "'if'",
    ),
    "remote $ref": (INTEGER | {"$ref": "https://example.invalid/a.json"}, 1, "a", "not in the schema"),
    "dangling $ref": (INTEGER | {"$ref": "#/$defs/gone"}, 1, "a", "not in the schema"),
    "$ref to itself": (INTEGER | LOOP, 1, "a", "back to itself"),
    "endless": (of(["next"], next=LOOP), {"next": {}}, ..., "without end"),
    "contradiction": (INTEGER | {"minimum": 2, "maximum": 1}, 1, ..., "no value fits .*minimum"),
    "empty enum": ({"enum": []}, 1, ..., "no value fits"),
    "unknown type": ({"type": "float", "maximum": 3}, 1.5, 4, "'type'"),
    "malformed": (of(a=INTEGER) | {"required": True, "anyOf": 1}, {"a": 1}, {"a": "b"}, "must be a list"),
    "not a schema": ("string", "a", ..., "is not a schema"),
    "huge bound": ({"type": "number", "minimum": 0, "maximum": 1.7976931348623157e308}, 1, -1, "'maximum'"),
    "many keys": ({"type": "object", "minProperties": 2}, {"a": 1}, 1, "minProperties"),
    "forks": (INTEGER | {"allOf": [{"anyOf": [{}, {}]}] * 40}, 1, "a", "too large"),
    "too wide": (of(**{f"p{n}": INTEGER for n in range(2001)}), {"p7": 1}, 1, "more than 2000"),
}  # fmt: skip


@pytest.mark.parametrize("name", ["generic", "qwen3.5", "gemma"])
@pytest.mark.parametrize("case", RELAXED)
def test_what_cannot_be_enforced_is_relaxed_or_else_named(named, name, case):
    model, (schema, good, bad, cause) = named(name), RELAXED[case]
    tools = [Tool("f", None, of(["x", "y"], x=schema, y=INTEGER))]
    matcher, call = model.matcher(tools), ("f", {"x": good, "y": 1})
    assert model.accepts(matcher, model.written(call))
    assert model.parse(tools, model.written(call)) == ("", [call])
    assert not model.accepts(matcher, model.written(("f", {"x": good, "y": "a"})))
    if bad is not ... and not (name == "qwen3.5" and isinstance(good, str) and bad is None):
        assert not model.accepts(matcher, model.written(("f", {"x": bad, "y": 1})))
    with pytest.raises(RequestError, match=f"tool 'f'.*{cause}"):
        model.matcher([Tool("f", None, tools[0].parameters, strict=True)])


@pytest.mark.parametrize(
    "parameters",
    [
        STRING,
        {"type": "array"},
        [],
        True,
        {"properties": 1},
        {"$ref": "#"},
        {"not": {}},
        {"$defs": 1, "required": 1},
    ],
)
def test_parameters_that_describe_no_object_allow_any(model, parameters):
    assert judge(model, parameters)("ab")
    assert "QUESTION" in model.prompt(
        [{"role": "user", "content": "QUESTION"}], [Tool("f", None, parameters)]
    )


def test_a_contradiction_does_not_lose_an_optional_argument(model):
    accepts = judge(model, of(a=INTEGER | {"enum": ["1"]}, b={"not": {}}, c=False))
    assert [key for key in "abc" if accepts(key)] == ["a"]


def test_a_lone_surrogate_in_a_schema_is_mended(model):
    assert judge(model, of(**{"a\ud83c": INTEGER}))(["a\ufffd"])


def test_a_union_at_the_top(model):
    accepts = judge(model, {"anyOf": [of("ab", a=INTEGER, b=INTEGER), of("c", c=INTEGER)]}, strict=True)
    assert [keys for keys in ["", "a", "ba", "c", "ac"] if accepts(keys)] == ["ba", "c"]


def test_the_model_is_shown_what_is_relaxed(model):
    schema = of(x=RELAXED["word boundary"][0], y=RELAXED["overlap"][0], z=RELAXED["malformed"][0])
    tool = Tool("f", None, schema | {"anyOf": [{"required": ["x"]}]})
    prompt = model.prompt([{"role": "user", "content": "Hi"}], [tool])
    assert r'"\\bv"' in prompt and '"oneOf"' in prompt and prompt.count('"anyOf"') == 2


PATCH = r"""
start: "*** Start" LF change+ "*** Stop" LF?  // a comment
change: "*** Edit: " path LF line+ -> edit
?path: /(.+)/
line: ("+" | "-") /(.*)/ LF
%import common.LF
"""
SUMS = r"""
start: term (("+" | "\\") term)*
term: NUMBER | "(" start ")" | "\"" "a".."c"~1..2 "\""
%import common (NUMBER, WS)
%ignore WS
"""
CUSTOM = {
    "patch": (
        InputFormat("lark", PATCH),
        ['*** Start\n*** Edit: é.py\n+\tprint("a\\n")\n-\n*** Stop' + end for end in ("", "\n")],
        ["", "*** Start\n*** Edit: a\nb\n+c\n*** Stop", "*** Start\n*** Edit: a\n+c\\n*** Stop"],
    ),
    "recursive": (InputFormat("lark", SUMS), ['(1 +\n(2.5\\"ab")) ', "7"], ["(1", '"abc"', "1+"]),
    "regex": (InputFormat("regex", r'^(?i:a)"[^"x]*"\s\d/$'), ['A"\\\n\x01"\t1/'], ['a"x" 1/', 'a""" 1/']),
    "text": (InputFormat("text"), ["", 'any "thing"\n'], []),
    "not enforceable": (InputFormat("lark", "start: %json {}"), ["anything"], []),
    "endless": (InputFormat("lark", 'start: "a" start'), ["anything"], []),
    "runs on": (InputFormat("lark", 'start: /[^()]+/ "\\"" | "(" start ")"'), ['(a")'], []),
}


@pytest.mark.parametrize("case", CUSTOM)
def test_a_custom_tool_is_held_to_its_grammar(spelled, case):
    grammar, good, bad = CUSTOM[case]
    tools = [Tool("f", "Does it.", input_format=grammar)]
    matcher = spelled.matcher(tools)
    for text in good + bad:
        assert spelled.accepts(matcher, spelled.written(("f", {"input": text}))) == (text in good), text
    for call in (("f", {"input": text}) for text in good):
        assert spelled.parse(tools, spelled.written(call)) == ("", [call])
    assert not spelled.accepts(matcher, spelled.written(("f", {})))
    assert grammar.definition in tools[0].declaration()["function"]["description"]
