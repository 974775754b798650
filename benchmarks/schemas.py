"""Runs real JSON Schemas with speculation on and off, and counts how their answers end.

python benchmarks/schemas.py FILE.jsonl MODEL [START STOP]

Each line of the file has an "id" and a "schema". START and STOP take a range of its lines.
"""

import json
import re
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

from jsonschema.validators import validator_for

from longstride import LLM, RequestError, SamplingParams

MESSAGES = [{"role": "user", "content": "Write a short example of a JSON document."}]
PARAMS = SamplingParams(max_tokens=512, seed=0)  # sampled with the model's own defaults
OUTCOMES = ("valid", "length", "refused", "invalid", "refused without a keyword", "changed by speculation")


def keys_of(value):
    if isinstance(value, dict):
        return set(value).union(*map(keys_of, value.values()))
    return set().union(*map(keys_of, value)) if isinstance(value, list) else set()


def judge_refusal(schema, message):
    keywords = keys_of(schema) & set(validator_for({}).VALIDATORS).union(["dependencies", "additionalItems"])
    named = keywords & set(re.findall(r"[$\w]+", message))
    return "refused" if named else "refused without a keyword", message


def judge_answer(schema, answer, plain):
    if (answer.token_ids, answer.finish_reason) != (plain.token_ids, plain.finish_reason):
        return "changed by speculation", answer.text
    if answer.finish_reason == "length":
        return "length", answer.text
    try:
        error = next(validator_for(schema)(schema).iter_errors(json.loads(answer.text)), None)
    except ValueError as not_json:
        error = not_json
    return ("invalid", f"{answer.text}\n{error}") if error else ("valid", answer.text)


def run(llm, schemas, params=PARAMS):
    """An outcome and its detail for each of `schemas`, which are by name."""
    outcomes, accepted = {}, {}
    for name, schema in schemas.items():
        try:
            llm.chat(MESSAGES, replace(params, json_schema=schema, max_tokens=0))
            accepted[name] = replace(params, json_schema=schema)
        except RequestError as error:
            outcomes[name] = judge_refusal(schema, str(error))
    if accepted:
        on, off = (
            llm.chat([MESSAGES] * len(accepted), [replace(p, speculate=speculate) for p in accepted.values()])
            for speculate in (True, False)
        )
        for name, answer, plain in zip(accepted, on, off, strict=True):
            outcomes[name] = judge_answer(schemas[name], answer, plain)
    return outcomes


def read(path):
    rows = map(json.loads, Path(path).read_text(encoding="utf-8").splitlines())
    return {row["id"]: row["schema"] for row in rows}


def main(path, model, start=0, stop=sys.maxsize):
    schemas = dict(list(read(path).items())[int(start) : int(stop)])
    with LLM(model) as llm:
        outcomes = run(llm, schemas)
    for name, (outcome, detail) in outcomes.items():
        if outcome != "valid":
            print(f"{name}: {outcome}: {repr(detail[-70:]) if outcome == 'length' else detail}")
    counts = Counter(outcome for outcome, _ in outcomes.values())
    for outcome in OUTCOMES:
        print(f"{outcome:<28}{counts[outcome]:>4}{counts[outcome] / len(outcomes):>6.0%}")
    sys.exit(any(counts[outcome] for outcome in OUTCOMES[3:]))


if __name__ == "__main__":
    main(*sys.argv[1:])
