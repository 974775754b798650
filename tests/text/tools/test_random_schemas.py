"""Random schemas, judged by `jsonschema`: what a strict grammar allows is valid, and it has no dead end."""

import json
import os
import random

import llguidance
import pytest
from jsonschema import Draft202012Validator

from longstride import RequestError, SamplingParams
from longstride.sampling.grammar import grammar_source
from longstride.text.tools import Tool

SEEDS = range(int(os.environ.get("LONGSTRIDE_SCHEMAS", 60)))
KEYS = ["a", "b", "ab"]
SCALARS = [0, 1, 2.5, "a", "b", "", None, True]


def random_schema(rng, depth):
    def inner():
        return random_schema(rng, depth - 1)

    def some(**options):
        return {key: make() for key, make in options.items() if rng.random() < 0.3}

    def count():
        return rng.randrange(4)

    match rng.randrange(4) if depth <= 0 else rng.randrange(12):
        case 0:
            return {"enum": rng.sample(SCALARS, rng.randint(1, 4))} | some(minimum=count, minLength=count)
        case 1:
            return {"type": "integer"} | some(minimum=count, maximum=count)
        case 2:
            return {"type": "string", "maxLength": count()} | some(pattern=lambda: rng.choice(["^a", "b$"]))
        case 3:
            return rng.choice([{"type": "null"}, {"type": "boolean"}, {"$ref": "#"}, {"not": {}}])
        case 4 | 5:
            sizes = some(minItems=count, maxItems=count, uniqueItems=lambda: True)
            return {"type": "array", "items": inner()} | sizes | some(prefixItems=lambda: [inner()])
        case 6 | 7:
            return {rng.choice(["anyOf", "oneOf", "allOf"]): [inner(), inner()]}
    return {"type": "object", "properties": {key: inner() for key in rng.sample(KEYS, count())}} | some(
        required=lambda: rng.sample(KEYS, rng.randint(1, 2)),
        additionalProperties=lambda: rng.choice([False, inner()]),
        patternProperties=lambda: {rng.choice(["^a", "b"]): inner()},
        minProperties=count,
        maxProperties=count,
        anyOf=lambda: [{"required": [key]} for key in rng.sample(KEYS, 2)],
    )


def schemas():
    return [{"type": "object", "properties": {"x": random_schema(random.Random(seed), 3)}} for seed in SEEDS]


@pytest.mark.parametrize("name", ["generic", "qwen3.5", "gemma"])
def test_calls(named, name):
    model, checked = named(name), 0
    for schema in schemas():
        for strict in False, True:
            tools = [Tool("f", None, schema | {"required": ["x"]}, strict=strict)]
            try:
                matcher = model.matcher(tools, parallel=False)
            except RequestError:
                assert strict
                continue
            for seed in range(3):
                text, finished = model.walk(matcher, seed, limit=250)
                calls = model.parse(tools, text)[1]
                assert calls or not finished, (schema, text)
                if calls and strict:
                    assert Draft202012Validator(tools[0].parameters).is_valid(calls[0][1]), (schema, text)
                    checked += 1
    assert checked > len(SEEDS) // 2


def test_answers(named):
    model, checked = named("generic"), 0
    for schema in schemas():
        try:
            source = grammar_source(SamplingParams(json_schema=schema))
        except RequestError:
            continue
        matcher = llguidance.LLMatcher(model.vocabulary, source.text, log_level=0)
        for text, finished in (model.walk(matcher, seed, limit=250) for seed in range(6)):
            assert not finished or Draft202012Validator(schema).is_valid(json.loads(text)), (schema, text)
            checked += finished
    assert checked > len(SEEDS)
