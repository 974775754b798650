"""Runs jobs in this process, and reads their output."""

import json

from longstride.batch.job import Job, run
from longstride.loading.options import EngineOptions

# What differs between two runs of one request.
_CHANCE = {"id", "request_id", "created", "created_at", "completed_at", "speculation", "cached_tokens"}


class Silent:
    surveyed = started = advanced = failed = lambda *_: None


def run_job(model, source, output, *, observer=None, engine=None, template=None, raw=False, **sampling):
    options = EngineOptions(**{"threads": 1, "drafters": "none"} | (engine or {}))
    job = Job(
        model=str(model),
        engine=options,
        input=source,
        output=output,
        sampling=sampling,
        template=template,
        raw=raw,
    )
    run(job, observer or Silent())
    return read(output)


def write(path, lines):
    path.write_text("".join(f"{line if isinstance(line, str) else json.dumps(line)}\n" for line in lines))
    return path


def read(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def text_of(record):
    [choice] = record["response"]["body"]["choices"]
    return choice["message"]["content"] if "message" in choice else choice["text"]


def settled(value):
    if isinstance(value, dict):
        return {key: settled(item) for key, item in value.items() if key not in _CHANCE}
    return [settled(item) for item in value] if isinstance(value, list) else value
