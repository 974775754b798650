"""Schemas that look troublesome and are not, and real ones."""

import random
from dataclasses import replace

import pytest

from benchmarks import schemas as benchmark
from longstride import LLM, SamplingParams
from longstride.session.prompt import make_request
from longstride.text.workarounds.endless import is_endless_schema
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


OPEN = {"type": "object", "properties": {"n": NULL}}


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
        verdicts.append(not is_endless_schema({"$defs": definitions, "$ref": "#/$defs/a"}))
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
