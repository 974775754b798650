"""Runs jobs in this process, and reads their output."""

import csv
import json

from openpyxl import load_workbook

from longstride.batch.job import Job, run
from longstride.batch.observer import Observer
from longstride.batch.source import InputFile
from longstride.loading.options import EngineOptions

# What differs between two runs of one request.
_CHANCE = {"id", "request_id", "created", "created_at", "completed_at", "speculation", "cached_tokens"}


class Silent(Observer):
    """Takes a test's own callbacks as attributes."""


def run_job(model, source, output, *, observer=None, engine=None, template=None, raw=False, **sampling):
    options = EngineOptions(**{"threads": 1, "drafters": "none"} | (engine or {}))
    given = {
        name: sampling.pop(name)
        for name in ("table", "retry", "system", "truncate", "image_columns")
        if name in sampling
    }
    job = Job(
        model=str(model),
        engine=options,
        input=InputFile(source),
        output=output,
        sampling=sampling,
        template=template,
        raw=raw,
        **given,
    )
    run(job, observer or Silent())
    return read(output)


def write(path, lines):
    path.write_text("".join(f"{line if isinstance(line, str) else json.dumps(line)}\n" for line in lines))
    return path


def read(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def read_table(path):
    """The rows of a table that a job wrote, with the header."""
    if path.suffix == ".xlsx":
        return [list(row) for row in load_workbook(path).active.values]
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def text_of(record):
    [choice] = record["response"]["body"]["choices"]
    return choice["message"]["content"] if "message" in choice else choice["text"]


def settled(value):
    if isinstance(value, dict):
        return {key: settled(item) for key, item in value.items() if key not in _CHANCE}
    return [settled(item) for item in value] if isinstance(value, list) else value
