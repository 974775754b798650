import json

import jsonschema
import pytest

from longstride.errors import RequestError
from longstride.text.parts import ToolCall
from longstride.text.tools import Tool


def record(required=None, **properties):
    return {"type": "object", "properties": properties, "required": list(required or properties)}


STRING, INTEGER = {"type": "string"}, {"type": "integer"}
EDIT = Tool(
    "edit",
    "Edits a file.",
    {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "type": "object",
        "properties": {
            "path": {"type": "string", "minLength": 1, "format": "path", "description": "Where."},
            "mode": {"enum": ["add", "add more", ""], "default": "add"},
            "line": {"type": "integer", "minimum": 1, "maximum": 500},
            "all": {"type": "boolean"},
            "note": {"anyOf": [STRING, {"type": "null"}]},
            "limit": {"type": ["number", "null"]},
            "edits": {"type": "array", "items": {"$ref": "#/$defs/Part"}, "minItems": 1, "maxItems": 2},
            "env": {"type": "object", "propertyNames": STRING, "additionalProperties": STRING},
        },
        "required": ["path"],
        "additionalProperties": False,
        "$defs": {"Part": record(["old"], old=STRING, Up=INTEGER) | {"additionalProperties": False}},
    },
)
# Its name starts like another's, and its definition has the name of another's.
TREE = Tool(
    "edit.tree",
    None,
    record(root={"$ref": "#/$defs/Part"})
    | {
        "$defs": {"Part": record(["n"], n=INTEGER, kids={"type": "array", "items": {"$ref": "#/$defs/Part"}})}
    },
)
TOOLS = [EDIT, TREE, Tool("now")]
FULL = {
    "path": 'a "b"\\é😀\n',
    "mode": "add more",
    "line": 12,
    "all": True,
    "note": None,
    "limit": -1.5,
    "edits": [{"old": "x}]", "Up": 1}, {"old": ""}],
    "env": {"A B": "1"},
}
GOOD = [
    ("edit", FULL),
    ("edit", {"path": "p", "mode": "", "all": False, "note": "None of it", "limit": None}),
    ("edit.tree", {"root": {"n": 1, "kids": [{"n": 2, "kids": []}, {"n": 3}]}}),
    ("now", {}),
]
BAD = [
    ("edits", {"path": "p"}),
    ("edit", {}),
    ("edit", {"path": ""}),
    ("edit", {"path": "p", "mode": "remove"}),
    ("edit", {"path": "p", "line": 501}),
    ("edit", {"path": "p", "line": "one"}),
    ("edit", {"path": "p", "edits": []}),
    ("edit", {"path": "p", "edits": [{"old": "a"}] * 3}),
    ("edit", {"path": "p", "edits": [{"n": 1}]}),
    ("edit", {"path": "p", "env": {"A": 1}}),
    ("edit", {"path": "p", "unknown": 1}),
    ("edit.tree", {"root": {"n": 1, "kids": [{}]}}),
    ("now", {"zone": "UTC"}),
]
# (schema of one argument, values that fit, values that do not)
VALUES = [
    ({"type": "string", "pattern": "^a/\\d+$|z"}, ["a/12", "xzx"], ["a/", "ba/1"]),
    ({"type": "string", "minLength": 2, "maxLength": 3}, ["éé", "a\nb"], ["é", "abcd"]),
    ({"type": ["string", "null"], "maxLength": 500}, ['a\n</p\n<|"<', "a" * 500], ["a" * 501]),
    ({"type": ["string", "integer"], "maximum": 20}, ["007", "12 a", "1.5", 12], [21]),
    ({"type": ["string", "array", "boolean"], "items": INTEGER}, ["a", [1], True], [["a"]]),
    ({}, ["a", 1.5, None, [1, "a"], {"k": {"l": [True, None]}}], []),
    ({"enum": [1, "a", None, [2], {"k": "v"}]}, [1, "a", None, [2], {"k": "v"}], [2, "b", [], {"k": "w"}]),
    ({"type": "string", "enum": ["a", "bb", 1], "minLength": 2}, ["bb"], ["a", 1]),
    ({"allOf": [{"type": "number", "minimum": 1}, INTEGER | {"minimum": 3, "maximum": 9}]}, [3], [2, 3.5]),
    ({"allOf": [record(a=INTEGER), record(b=STRING)]}, [{"a": 1, "b": "c"}], [{"a": 1}]),
    (
        {"oneOf": [record(k={"const": "a"}, v=INTEGER), record(k={"const": "b"}, v=STRING)]},
        [{"k": "a", "v": 1}, {"k": "b", "v": "1"}],
        [{"k": "a", "v": "1"}],
    ),
    (
        {"type": "array", "prefixItems": [INTEGER, STRING], "items": False},
        [[], [1, "a"]],
        [["a"], [1, "a", 2]],
    ),
    ({"type": "array", "items": INTEGER, "minItems": 3}, [[1, 2, 3], [1, 2, 3, 4]], [[1, 2]]),
    ({"type": "array", "items": [INTEGER, STRING], "maxItems": 2}, [[1, "a"]], [["a", 1]]),
    ({"anyOf": [{"not": {}}, INTEGER]}, [1], ["a"]),
    ({"oneOf": [{"enum": ["all"]}, STRING | {"pattern": "(^1+$)|(^2$)"}]}, ["all", "11", "2"], ["12"]),
    (
        {"type": "array", "items": {"enum": ["a", "b", 1]}, "uniqueItems": True},
        [[1, "b", "a"]],
        [["a", 1, "a"]],
    ),
    ({"type": "object", "patternProperties": {"^a": INTEGER}}, [{"ab": 1, "b": "c"}], [{"ab": "c"}]),
    ({"anyOf": [{"$ref": "#"}, {"type": "null"}]}, [{"x": {"x": None}}], [{"x": 1}]),
]


def test_what_the_template_writes_is_accepted_and_read_back(spelled):
    for matcher in spelled.matcher(TOOLS), spelled.matcher(TOOLS, required=False):
        for call in GOOD:
            text = spelled.written(call)
            assert spelled.accepts(matcher, text), text
            assert spelled.parse(TOOLS, text) == ("", [call])


def test_wrong_names_and_arguments_are_refused(spelled):
    for matcher in spelled.matcher(TOOLS), spelled.matcher(TOOLS, required=False):
        assert [call for call in BAD if spelled.accepts(matcher, spelled.written(call))] == []


def test_parallel_calls(spelled):
    if spelled.name in ("llama", "gpt-oss"):
        assert not spelled.accepts(spelled.matcher(TOOLS), spelled.written(GOOD[3]) * 2)
        return
    text = spelled.written(*GOOD)
    assert spelled.accepts(spelled.matcher(TOOLS), text)
    assert not spelled.accepts(spelled.matcher(TOOLS, parallel=False), text)
    assert spelled.parse(TOOLS, text) == ("", GOOD)


def test_text_is_free_unless_a_call_is_required(spelled):
    auto, required = spelled.matcher(TOOLS, required=False), spelled.matcher(TOOLS)
    call = spelled.written(GOOD[3])
    for text in "", "Hi <b> [1] {x}\n\n", "a <tool_call":
        assert spelled.accepts(auto, text)
        assert not spelled.accepts(required, text)
        assert spelled.parse(TOOLS, text) == (text, [])
    text = f"Wait.\n\n{call}"
    assert spelled.accepts(auto, text)
    assert not spelled.accepts(required, text)
    assert spelled.parse(TOOLS, text) == ((text, []) if spelled.name == "llama" else ("Wait.", [GOOD[3]]))


def test_a_spelled_out_marker_does_not_escape_the_grammar(model):
    text = model.format.opener + model.written(BAD[1]).removeprefix(model.format.opener)
    assert not model.accepts(model.matcher(TOOLS, required=False), text, spelled_out=True)


@pytest.mark.parametrize("schema", [record(name=STRING), {"type": "object"}])
def test_a_json_answer_or_calls(spelled, schema):
    matcher = spelled.matcher(TOOLS, required=False, content_schema=schema)
    call = spelled.written(GOOD[3])
    assert spelled.accepts(matcher, call)
    assert not spelled.accepts(matcher, "Hello")
    assert not spelled.accepts(matcher, spelled.written(BAD[1]))
    for name in "Ann", "now", call:
        answer = json.dumps({"name": name}, ensure_ascii=False)
        assert spelled.accepts(matcher, answer, spelled_out=True)
        assert spelled.parse(TOOLS, answer, json_answer=True) == (answer, [])
    assert spelled.parse(TOOLS, call, json_answer=True) == ("", [GOOD[3]])


def test_llama_may_tag_its_call(named):
    llama = named("llama")
    text = "<|python_tag|>" + llama.written(GOOD[0])
    assert llama.accepts(llama.matcher(TOOLS, required=False), text)
    assert llama.parse(TOOLS, text) == ("", [GOOD[0]])
    with pytest.raises(RequestError, match="look the same"):
        llama.matcher(TOOLS, required=False, content_schema=record(name=STRING, parameters=STRING))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "lfm2",
            '<|tool_call_start|>[edit(path="p", note=\'a "b"\\\'\\\\\n\', all=true)]<|tool_call_end|>',
        ),
        ("mistral-3.2", "[TOOL_CALLS]edit[ARGS]JSON"),
        ("gpt-oss", " to=functions.edit <|constrain|>json<|message|>JSON"),
        ("gpt-oss", " to=functions.edit<|channel|>commentary<|message|>JSON"),
    ],
)
def test_a_model_may_spell_a_call_unlike_its_history(named, name, text):
    arguments = {"path": "p", "note": 'a "b"\'\\\n', "all": True}
    model, text = named(name), text.replace("JSON", json.dumps(arguments))
    assert model.accepts(model.matcher(TOOLS), text)
    assert model.parse(TOOLS, text) == ("", [("edit", arguments)])
    assert model.events(TOOLS, *text) == model.events(TOOLS, text)


@pytest.mark.parametrize("required", [True, False])
def test_random_walks_give_valid_calls(spelled, required):
    matcher, made = spelled.matcher(TOOLS, required=required), 0
    validators = {tool.name: jsonschema.Draft202012Validator(tool.parameters or {}) for tool in TOOLS}
    for seed in range(20):
        text, finished = spelled.walk(matcher, seed)
        content, calls = spelled.parse(TOOLS, text)
        for name, arguments in calls:
            validators[name].validate(arguments)
        if finished:
            assert len(calls) == sum(isinstance(event, ToolCall) for event in spelled.events(TOOLS, text))
            assert (calls and not content) if required else (calls or content == text)
        made += len(calls)
    assert made >= (10 if required else spelled.name not in ("llama", "gpt-oss"))


@pytest.mark.parametrize(("schema", "good", "bad"), VALUES)
def test_schemas_hold_where_arguments_are_not_json(raw, schema, good, bad):
    tools = [Tool("f", None, record(x=schema), strict=True)]
    matcher = raw.matcher(tools, parallel=False)
    for value in good + bad:
        call = ("f", {"x": value})
        assert raw.accepts(matcher, raw.written(call)) == (value in good), value
    for value in good:
        assert raw.parse(tools, raw.written(("f", {"x": value}))) == ("", [("f", {"x": value})])
    calls = [call for seed in range(12) for call in raw.parse(tools, raw.walk(matcher, seed)[0])[1]]
    assert calls
    for _, arguments in calls:
        draft = (
            jsonschema.Draft7Validator
            if isinstance(schema.get("items"), list)
            else jsonschema.Draft202012Validator
        )
        draft(tools[0].parameters).validate(arguments)


def test_odd_names_and_keys(spelled):
    keys = ["-A", 'a"b', "c/d\\", "e>f", "é \x7f"]
    tools = [Tool("mcp/é.x-1", None, record(**dict.fromkeys(keys, INTEGER)))]
    call = (tools[0].name, dict.fromkeys(keys, 1))
    assert spelled.accepts(spelled.matcher(tools), spelled.written(call))
    tools = [Tool('a"b\\', None, record(**{"x:y}": {"const": 1}}))]
    text, _ = spelled.walk(spelled.matcher(tools, parallel=False), 0)
    assert spelled.parse(tools, text) == ("", [('a"b\\', {"x:y}": 1})])


@pytest.mark.parametrize("raw", ["qwen3.5", "gemma"], indirect=True)
def test_a_constant_cannot_hold_the_end_of_a_raw_string(raw):
    schema = record(x={"const": '<|"|>\n</parameter>'})
    with pytest.raises(RequestError, match=r"tool 'f'.*ends a string"):
        raw.matcher([Tool("f", None, schema, strict=True)])
    assert raw.accepts(raw.matcher([Tool("f", None, schema)]), raw.written(("f", {"x": "a"})))


def test_bad_tools():
    for fields in [""], ["a\n"], ["f", 1], ["f", "", []], ["f", "", STRING], ["f", "", {"a": {1}}]:
        with pytest.raises(RequestError, match="tool"):
            Tool(*fields, strict=True)
