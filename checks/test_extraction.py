"""A real model fills a spreadsheet from one command, and the same one after a kill and a resume."""

import json
import subprocess
import time

import pytest
from jsonschema import validate

from tests.batch.jobs import read, read_table, text_of
from tests.server.harness import COMMAND
from tests.support.shared import shared_file

TEMPLATE = "Extract product, mood, tags, stars as JSON: {text}"


@pytest.mark.parametrize("name", ["review", "review_with_set"])
def test_every_review_gets_a_valid_row(tmp_path, name):
    source, schema = (shared_file(f"cases/tables/{file}") for file in ("reviews.csv", f"{name}.schema.json"))
    command = [*COMMAND, "batch", "HuggingFaceTB/SmolLM2-135M-Instruct", "-i", source, "--template", TEMPLATE]
    command += ["--json-schema", schema, "--temperature", "0", "--max-tokens", "200", "--table"]
    whole, resumed, records = (tmp_path / f for f in ("whole.xlsx", "resumed.xlsx", "resumed.records.jsonl"))

    subprocess.run([*command, whole], check=True)
    with subprocess.Popen([*command, resumed]) as process:
        while process.poll() is None and not (records.exists() and records.stat().st_size):
            time.sleep(0.05)
        process.kill()
    assert not resumed.exists()
    subprocess.run([*command, resumed], check=True)

    table = read_table(resumed)
    assert table == read_table(whole)
    assert [row[:3] for row in table] == read_table(source)
    assert [row[-2:] for row in table[1:]] == [["stop", None]] * 90
    for record in read(records):
        validate(json.loads(text_of(record)), json.loads(schema.read_text()))
