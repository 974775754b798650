"""Outputs of format 1, which users keep. Those in format_1/ are real ones, and must never be written anew."""

import hashlib
import json
from pathlib import Path

import pytest

from longstride import OptionError, _native
from longstride.loading.options import EngineOptions
from tests.batch.jobs import read, read_table, run_job, settled, text_of, write

KEPT = Path(__file__).with_name("format_1")
FLAGS = {"template": "Say {text}", "max_tokens": 4}


@pytest.fixture
def stored(tiny_folder):
    """Reads a stored output. Libraries may lay out the model's files anew, so their digest is too."""
    files = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"]
    digests = [hashlib.sha256((tiny_folder / f).read_bytes()).digest() for f in [*files, "model.safetensors"]]
    model = hashlib.sha256(b"".join(digests)).hexdigest()[:16]
    return lambda name: [r | {"job": r["job"] | {"model": model}} for r in read(KEPT / f"{name}.out.jsonl")]


def lasting(record):
    """A record, less what the migration sets."""
    job = {
        name: value for name, value in record["job"].items() if name not in ("input", "requests", "begun_in")
    }
    return record | {"longstride_batch": None, "row": None, "job": job}


def test_it_resumes_with_the_answers_that_it_had(stored, tiny_folder, tmp_path, monkeypatch):
    # It was written with a cache of floats, whose bits in a short context are still the same.
    monkeypatch.setattr(EngineOptions, "kv_format", lambda _: _native.KvFormat.f16)
    records = stored("first_release")
    source = write(tmp_path / "in.csv", ["id;text", "a;one", "b;two;three", "", 'c;"fo\nur"', "d;five"])
    output = write(tmp_path / "out", [records[3], records[1]])
    flags = {"max_tokens": 6, "temperature": 0.9, "stop": ["é"], "json_schema": '{"type": "string"}'}
    resumed = run_job(tiny_folder, source, output, template="Say {text}", **flags)
    assert list(map(lasting, resumed[1::2])) == list(map(lasting, records[1::2]))
    assert all((record["longstride_batch"], record["job"]) == (2, resumed[0]["job"]) for record in resumed)
    for old, new in zip(records[::2], resumed[::2], strict=True):
        assert all(new[key] == old[key] for key in ("custom_id", "line", "index"))
        assert all(
            new["response"]["body"][key] == old["response"]["body"][key] for key in ("choices", "seed")
        )


@pytest.mark.parametrize("name", ["export.csv", "array.json"])
def test_it_opens_whole_with_its_errors_and_gives_a_table(stored, tiny_folder, tmp_path, name):
    records = stored(Path(name).stem)
    output, table = write(tmp_path / "out", records), tmp_path / "table.csv"
    opened = run_job(tiny_folder, KEPT / name, output, table=table, **FLAGS)
    assert list(map(lasting, opened)) == list(map(lasting, records))
    assert [row[-1] for row in read_table(table)[1:]] == [
        (r["error"] or {}).get("message", "") for r in records
    ]
    assert run_job(tiny_folder, KEPT / name, output, **FLAGS) == opened


def test_it_can_grow_and_be_retried_at_once(stored, tiny_folder, tmp_path):
    source = tmp_path / "in.csv"
    source.write_bytes((KEPT / "export.csv").read_bytes() + b"\r\n7,new,g\r\n")
    output = write(tmp_path / "out", stored("export"))
    records = run_job(tiny_folder, source, output, retry=True, **FLAGS | {"max_tokens": 5})
    fresh = run_job(tiny_folder, source, tmp_path / "fresh", **FLAGS | {"max_tokens": 5})
    assert [r["custom_id"] for r in records if not r["error"]] == ["007", "4", "5", "6", "7"]
    assert [text_of(r) for r in records if not r["error"]] == [text_of(r) for r in fresh if not r["error"]]


@pytest.mark.parametrize(
    ("name", "edit", "flags", "cause"),
    [
        ("export", (b"last", b"lost"), {}, "the input has changed"),
        ("export", (b"last,f", b"last,ff"), {}, "the input has changed"),
        ("export", (b"", b""), {"seed": 1}, "--seed was not given"),
        ("title", (b"", b""), {}, "may have misread a title"),
    ],
)
def test_what_is_not_this_job_is_left_as_it_is(stored, tiny_folder, tmp_path, name, edit, flags, cause):
    (tmp_path / "in.csv").write_bytes((KEPT / f"{name}.csv").read_bytes().replace(*edit))
    output = write(tmp_path / "out", stored(name))
    with pytest.raises(OptionError, match=cause):
        run_job(tiny_folder, tmp_path / "in.csv", output, **FLAGS, **flags)
    assert read(output) == stored(name)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.csv", "out"]


@pytest.mark.parametrize(
    ("name", "template", "prompt"),
    [
        ("braces.jsonl", "{text} {yes/no} {user.name} {{f(x)}}", "b {yes/no} {user.name} {{f(x)}}"),
        ("stray.csv", "{text}", 'He said "no"'),
    ],
)
def test_it_goes_on_reading_as_it_did(stored, tiny_folder, tmp_path, name, template, prompt):
    lines = {
        "braces.jsonl": ["", *({"text": text, "user": {"name": "Ada"}} for text in "ab")],
        "stray.csv": ["id,text", '1,"Hi" she said', '2,He said "no"'],
    }
    source, record = write(tmp_path / name, lines[name]), stored("title")[0]
    for key, data in (("input", source.read_bytes()), ("template", json.dumps(template).encode())):
        record["job"][key] = hashlib.sha256(data).hexdigest()[:16]
    output = write(tmp_path / "out", [record])
    resumed = run_job(tiny_folder, source, output, template=template, max_tokens=4)
    plain = write(tmp_path / "plain", [{"prompt": prompt}] * 2)
    expected = run_job(tiny_folder, plain, tmp_path / "expected", max_tokens=4)
    assert settled(resumed[1]["response"]) == settled(expected[1]["response"])
    assert run_job(tiny_folder, source, output, template=template, max_tokens=4) == resumed


def test_a_job_that_ignored_a_system_column_goes_on_without_it(stored, tiny_folder, tmp_path):
    source = write(tmp_path / "in.csv", ["text,system", "a,Linux", "b,Windows"])
    record = stored("title")[0]
    record["job"]["input"] = hashlib.sha256(source.read_bytes()).hexdigest()[:16]
    output = write(tmp_path / "out", [record])
    resumed = run_job(tiny_folder, source, output, **FLAGS)
    without = run_job(tiny_folder, source, tmp_path / "without", system="", **FLAGS)
    without[1]["job"]["begun_in"] = 1
    assert (text_of(resumed[0]), settled(resumed[1])) == (text_of(record), settled(without[1]))
    assert run_job(tiny_folder, source, output, **FLAGS) == resumed
