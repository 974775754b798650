"""Schemas that look troublesome and are not, and real ones."""

import json
import random
from dataclasses import replace
from itertools import product

import pytest

from benchmarks import schemas as benchmark
from longstride import LLM, RequestError, SamplingParams
from longstride.sampling.grammar import grammar_source
from longstride.session.prompt import make_request
from tests.support.engine import plain
from tests.support.grammars import record, valid_under
from tests.support.shared import shared_file

SELF, NULL = {"$ref": "#"}, {"type": "null"}
BUNDLED = {"$id": "urn:inner", "$ref": "#/$defs/value", "$defs": {"value": NULL}}
FINITE = {
    "optional": {"type": "object", "properties": {"next": SELF}, "additionalProperties": False},
    "nullable": record(next=SELF) | {"type": ["object", "null"]},
    "anyOf": record(next={"anyOf": [SELF, NULL]}),
    "tuple": {"type": "array", "prefixItems": [NULL], "items": SELF, "minItems": 1, "maxItems": 2},
    "mutual": record(a={"$ref": "#/$defs/a~1b"}, b={"$ref": "#/$defs/c%20d"})
    | {
        "$defs": {
            "a/b": {"anyOf": [{"$ref": "#/$defs/c%20d"}, NULL]},
            "c d": record(x={"$ref": "#/$defs/a~1b"}),
        }
    },
    "unused endless definition": NULL | {"$defs": {"pit": record(x={"$ref": "#/$defs/pit"})}},
    "bundled under its own $id": {"$ref": "#/$defs/value", "$defs": {"value": BUNDLED}},
    "keywords as names": record(
        **{"$ref": NULL, "format": {"const": {"format": "x"}}, "minProperties": NULL}
    ),
    "format as annotation": {"type": "string", "format": "colour", "maxLength": 3},
    "date": {"type": "string", "format": "date"},
    "one more key than required": record(a=NULL) | {"minProperties": 1},
    "bounds beyond a double": {"type": "integer", "minimum": 2**60 + 1, "maximum": 2**60 + 1023},
    "constant beyond a double": {"enum": [{"id": 2**64 + 1}]},
    "int64": {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
}


@pytest.mark.parametrize("case", FINITE)
def test_answers_are_valid(model, case):
    biases = [{}, dict.fromkeys(b"0", 20), dict.fromkeys(b"9", 20)]
    settings = {"json_schema": FINITE[case], "temperature": 3, "max_tokens": 200}
    answers = [plain(model, "hi", **settings, seed=seed, logit_bias=biases[seed % 3]) for seed in range(6)]
    whole = [answer.text for answer in answers if answer.finish_reason == "stop"]
    assert whole
    assert [text for text in whole if not valid_under(FINITE[case])(text)] == []


OPEN = {"type": "object", "properties": {"n": NULL}, "additionalProperties": True}


@pytest.mark.parametrize(
    ("schema", "text", "allowed"),
    [
        (OPEN, r'{"n": null, "m\n": "\t"}', True),
        (OPEN, r'{"n": null, "\u006e": 1}', False),
        ({"items": {"anyOf": [OPEN]}}, r'[{"\u006e": 1}]', False),
        ({"patternProperties": {"^n": NULL}}, r'{"\u006e": 1}', False),
        ({"properties": {"n": {"const": "\x1b"}}}, r'{"n": "\u001b"}', True),
        ({"properties": {"n": {"pattern": r"\x1B"}}}, r'{"n": "\u001b"}', True),
        ({"properties": {"n": {}}, "additionalProperties": False}, r'{"n": "\u001b"}', True),
    ],
)
def test_an_escape_cannot_get_a_key_past_its_schema(model, schema, text, allowed):
    matcher = make_request(model, [1], SamplingParams(json_schema=schema)).grammar.matcher.deep_copy()
    assert (matcher.try_consume_tokens(list(text.encode())) == len(text)) == allowed


A, B = {"properties": {"a": NULL}}, {"properties": {"b": NULL}}
OBJECT = {"type": "object"}
NEEDS_A, NEEDS_B = (OBJECT | part | {"required": [*part["properties"]]} for part in (A, B))
# A schema, and every set of keys from "abc" that it then allows, in order.
KEYS = {
    "closed": (A, ["", "a"]),
    "open": (A | {"additionalProperties": True}, None),
    "no list": (OBJECT | {"properties": {}}, None),
    "allOf": ({"allOf": [A, B]}, ["", "a", "b", "ab"]),
    "$ref beside properties": (A | {"$ref": "#/$defs/b", "$defs": {"b": B}}, ["", "a", "b", "ab"]),
    "anyOf beside properties": (A | {"anyOf": [NEEDS_B, {}]}, ["", "a", "b", "ab"]),
    "anyOf": ({"anyOf": [A, B]}, ["", "a", "b"]),
    "oneOf by its keys": ({"oneOf": [NEEDS_A, NEEDS_B]}, ["a", "b"]),
    "required but not listed": (A | {"required": ["b"]}, ["b", "ab"]),
    "minProperties": ({"allOf": [A, B], "minProperties": 2}, ["ab"]),
    "minProperties above the list": (NEEDS_A | {"minProperties": 2}, ["ab", "ac", "abc"]),
    "maxProperties": ({"allOf": [A, B], "maxProperties": 1}, ["", "a", "b"]),
}


def accepts(model, schema, value):
    matcher = make_request(model, [1], SamplingParams(json_schema=schema)).grammar.matcher.deep_copy()
    text = json.dumps(value).encode()
    return matcher.try_consume_tokens(list(text)) == len(text) and matcher.is_accepting()


@pytest.mark.parametrize("case", KEYS)
def test_an_object_is_closed_unless_it_asks_for_more(model, case):
    (schema, expected), every = KEYS[case], ["", "a", "b", "c", "ab", "ac", "bc", "abc"]
    assert [keys for keys in every if accepts(model, schema, dict.fromkeys(keys))] == (expected or every)


def test_a_set_over_an_enum_has_no_item_twice(model):
    schema = {
        "type": "array",
        "items": {"enum": list("abcd")},
        "uniqueItems": True,
        "minItems": 1,
        "maxItems": 3,
    }
    for items in (items for size in range(5) for items in product("abcd", repeat=size)):
        assert accepts(model, schema, items) == (1 <= len(items) == len(set(items)) <= 3), items


def test_a_tagged_union_of_references(model):
    pets = {kind: record(kind={"const": kind}, **{kind: NULL}) for kind in ("cat", "dog")}
    schema = {"$defs": pets, "oneOf": [{"$ref": f"#/$defs/{kind}"} for kind in pets]}
    for kind, key in product(pets, repeat=2):
        assert accepts(model, schema, {"kind": kind, key: None}) == (kind == key)


def test_an_object_with_500_optional_properties(model):
    schema = OBJECT | {"properties": {f"p{n}": NULL for n in range(500)}}
    answer = plain(
        model, "hi", json_schema=schema, temperature=3, seed=0, max_tokens=400, logit_bias={125: -5}
    )
    assert answer.finish_reason == "stop" and json.loads(answer.text) and valid_under(schema)(answer.text)


def test_random_definitions_are_called_endless_exactly_when_they_are():
    rng, names, verdicts = random.Random(0), "abcde", []
    for _ in range(500):
        # Each definition is a choice of records, and each record needs some definitions.
        needs = {n: [rng.sample(names, rng.randrange(3)) for _ in range(rng.randint(1, 2))] for n in names}
        definitions = {
            name: {"anyOf": [record(**{n: {"$ref": f"#/$defs/{n}"} for n in option}) for option in options]}
            for name, options in needs.items()
        }
        finite = set()
        for _ in names:
            finite |= {name for name in names if any(finite.issuperset(option) for option in needs[name])}
        try:
            verdicts.append(
                bool(grammar_source(SamplingParams(json_schema={"$defs": definitions, "$ref": "#/$defs/a"})))
            )
        except RequestError:
            verdicts.append(False)
        assert verdicts[-1] == ("a" in finite), needs
    assert set(verdicts) == {True, False}


def test_a_sample_of_real_schemas_on_a_real_model(smol_model):
    schemas = benchmark.read(shared_file("schemas/jsonschemabench.jsonl"))
    with LLM(smol_model) as llm:
        outcomes = benchmark.run(
            llm, dict(list(schemas.items())[::19]), replace(benchmark.PARAMS, max_tokens=64)
        )
    kinds = {outcome for outcome, _ in outcomes.values()}
    assert {"valid"} <= kinds <= {"valid", "length", "refused"}, outcomes
