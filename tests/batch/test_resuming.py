"""An output that is already there: resumed if it is this job's, and otherwise left as it is."""

import gc
import json
import shutil

import pytest

from longstride import LongstrideError, OptionError
from longstride.engine.step import Engine
from tests.batch.jobs import Silent, read, run_job, settled, text_of, write
from tests.checkpoints.gguf_files import random_gguf
from tests.support.models import chain, random_model, scripted_model

LINES = [*({"prompt": f"line {n}", "max_tokens": 9 - n} for n in range(5)), "oops"]
FLAGS = {"temperature": 0.9, "stop": ["zz"]}


@pytest.fixture(scope="module")
def whole(tiny_folder, tmp_path_factory):
    """The lines of the job's output, when nothing stops it."""
    folder = tmp_path_factory.mktemp("whole")
    run_job(tiny_folder, write(folder / "in", LINES), folder / "out", **FLAGS)
    return (folder / "out").read_bytes().splitlines(keepends=True)


@pytest.fixture
def resume(tiny_folder, tmp_path):
    def resume(data, model=tiny_folder, lines=LINES, **changes):
        (tmp_path / "out").write_bytes(data)
        settings = {name: value for name, value in (FLAGS | changes).items() if value is not None}
        return run_job(model, write(tmp_path / "in", lines), tmp_path / "out", **settings)

    return resume


@pytest.fixture
def refuses(resume, tmp_path):
    def refuses(data, cause, **changes):
        with pytest.raises(OptionError, match=cause):
            resume(data, **changes)
        assert (tmp_path / "out").read_bytes() == data

    return refuses


@pytest.mark.parametrize(
    ("kept", "torn"),
    [([], 0), ([], 3), ([], 90), ([4, 1], 1), ([4, 1], -2), ([4, 1], -1), ([5, 4, 3, 2, 1], -1)],
    ids=str,
)
def test_it_resumes_from_any_point_with_the_same_answers(resume, whole, tmp_path, kept, torn):
    records = resume(b"".join(whole[n] for n in kept) + whole[0][:torn])
    assert settled(records) == settled(list(map(json.loads, whole)))
    assert all(records[n] == json.loads(whole[n]) for n in kept)  # not answered again
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "out"]


def test_it_resumes_after_an_editor_and_a_power_cut(resume, whole):
    data = b"\xef\xbb\xbf" + whole[3].replace(b"\n", b"\r\n\r\n") + whole[1] + b"\0" * 99
    assert settled(resume(data)) == settled(list(map(json.loads, whole)))


def test_what_cannot_change_an_answer_may_change(resume, whole, tiny_folder, tmp_path):
    moved = shutil.copytree(tiny_folder, tmp_path / "moved")
    lines = [f"{line if isinstance(line, str) else json.dumps(line)}\r" for line in LINES]
    engine = {"threads": 2, "drafters": "auto", "cache_memory": "1MB"}
    records = resume(whole[2], model=moved, lines=lines, engine=engine)
    expected = b"".join(whole).decode().replace(str(tiny_folder), str(moved)).splitlines()
    assert settled(records[3:]) == settled(list(map(json.loads, expected[3:])))


def test_running_out_of_memory_stops_the_job_and_spoils_no_line(resume, whole, tmp_path, monkeypatch, caplog):
    def fail(engine):
        raise MemoryError

    with monkeypatch.context() as patch:
        patch.setattr(Engine, "step", fail)
        with pytest.raises(LongstrideError, match="ran out of memory"):
            resume(whole[1])
    gc.collect()
    assert not caplog.records
    assert settled(resume((tmp_path / "out").read_bytes())) == settled(list(map(json.loads, whole)))


def test_a_context_that_no_longer_fits_is_said_to_be_the_jobs(refuses, whole):
    refuses(whole[0], "needs .* begun with a context of 512", engine={"cache_memory": "64KB"})


def test_a_resumed_job_keeps_its_context(tiny_folder, tmp_path):
    source, output = write(tmp_path / "in", [{"prompt": "a", "ignore_eos": True}] * 2), tmp_path / "out"
    records = run_job(tiny_folder, source, output, engine={"context": 32})
    write(output, records[:1])
    assert settled(run_job(tiny_folder, source, output)) == settled(records)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"lines": LINES[:-1]}, "the input has changed"),
        ({"lines": [*LINES[:-1], "oopz"]}, "the input has changed"),
        ({"engine": {"weights": "q4"}}, "--weights was auto"),
        ({"engine": {"context": 64}}, "--context was 512"),
        ({"temperature": 0, "seed": 0}, "--seed was not given then, and --temperature was 0.9"),
        ({"stop": ["z"]}, "--stop has changed"),
        ({"stop": None}, "--stop was given then"),
        ({"system": "Be brief."}, "--system was not given"),
        ({"lines": [LINES[1], LINES[0], *LINES[2:], "more"]}, "the input has changed on line 1"),
        ({"lines": ["new", *LINES], "retry": True}, "the input has changed on line 1"),
        ({"max_tokens": 5, "retry": True}, "--max-tokens was not given then"),
        ({"raw": True}, "--raw was not given"),
        ({"template": "{prompt}!"}, "--template was not given"),
        ({"json_schema": "{}"}, "--json-schema was not given"),
    ],
)
def test_a_changed_job_is_refused(refuses, whole, changes, cause):
    refuses(whole[0] + whole[1][:50], cause, **changes)


@pytest.mark.parametrize("change", [{"seed": 1}, {"template": "{{ 1 }}"}, {"generation": {"top_k": 1}}])
def test_a_changed_model_is_refused(refuses, whole, tmp_path, change):
    refuses(whole[0], "the model has changed", model=random_model(tmp_path / "model", **change))


def test_a_model_that_changes_between_its_digest_and_its_loading_is_refused(resume, tmp_path):
    meddler, model = Silent(), random_model(tmp_path / "model")
    meddler.surveyed = lambda *_: random_model(model, seed=1)
    with pytest.raises(LongstrideError, match="has changed since it was opened"):
        resume(b"", model=model, observer=meddler)
    assert not (tmp_path / "out").read_bytes()


def test_a_changed_gguf_model_is_refused(resume, refuses, tmp_path):
    model = random_gguf(tmp_path)
    resume(b"", model=model)
    random_gguf(tmp_path, metadata={"general.sampling.top_k": 1})
    refuses((tmp_path / "out").read_bytes(), "the model has changed", model=model)


@pytest.mark.parametrize("data", [b"notes", b"\n\nnotes\n", b'{"id":"batch_req_1","custom_id":"a"}', b"{}\n"])
def test_a_file_that_is_not_ours_is_never_written(refuses, data):
    refuses(data, "did not write it")


def test_a_damaged_output_is_refused_by_its_line(refuses, whole):
    refuses(whole[0] + whole[1][:50] + b"\n" + whole[2], "Line 2 of .* is not a whole record")
    refuses(whole[0] + b"my notes", "Line 2 of .* is not a whole record")
    refuses(whole[0] + whole[1] + whole[0], "Line 3 of .* repeats")
    refuses(whole[0] + whole[1].replace(b"auto", b"q4"), "Line 2 of .* is from another job")
    refuses(whole[0].replace(b'"index":0', b'"index":6'), "does not hold")
    refuses(whole[0].replace(b'batch":2', b'batch":3'), "later Longstride")


def test_a_second_job_on_one_output_is_refused(tiny_folder, tmp_path):
    def start_another():
        with pytest.raises(LongstrideError, match="Another job is writing"):
            run_job(tiny_folder, source, tmp_path / "link")
        refusals.append(1)

    source, rival, refusals = write(tmp_path / "in", LINES), Silent(), []
    rival.started = start_another
    (tmp_path / "link").symlink_to("out")
    assert len(run_job(tiny_folder, source, tmp_path / "out", observer=rival)) == len(LINES)
    assert refusals == [1]


def test_an_output_that_is_replaced_midway_is_left_alone(tiny_folder, tmp_path):
    meddler = Silent()
    meddler.started = lambda: write(tmp_path / "notes", ["mine"]).replace(tmp_path / "out")
    with pytest.raises(LongstrideError, match="replaced while the job was running"):
        run_job(tiny_folder, write(tmp_path / "in", LINES), tmp_path / "out", observer=meddler)
    assert (tmp_path / "out").read_text() == "mine\n"


def test_sorting_keeps_a_link_and_a_files_permissions(tiny_folder, tmp_path):
    (tmp_path / "private").touch(0o600)
    (tmp_path / "out").symlink_to("private")
    run_job(tiny_folder, write(tmp_path / "in", LINES), tmp_path / "out")
    assert [record["line"] for record in read(tmp_path / "private")] == [1, 2, 3, 4, 5, 6]
    assert (tmp_path / "private").stat().st_mode & 0o777 == 0o600


def test_a_job_grows_by_its_new_rows_however_the_table_was_saved(tiny_folder, tmp_path):
    def run(lines, output="out"):
        source = write(tmp_path / "in.csv", lines)
        return run_job(tiny_folder, source, tmp_path / output, template="{text}", max_tokens=4)

    before = run(["id,text", "1,a", "2,b"])
    longer = ['"ID";"Text"', '1;"a"', "2;b", "3;c", "4;d"]
    grown = run(longer)
    assert grown[:2] == before
    assert list(map(text_of, grown)) == list(map(text_of, run(longer, "fresh")))
    assert run(longer) == grown
    with pytest.raises(OptionError, match="changed on line 5"):
        run([*longer[:-1], "4;e", "5;f"])


def test_a_retry_answers_only_what_failed_or_was_cut_short_and_loses_nothing_if_stopped(tmp_path):
    def run(lines, **settings):
        source = write(tmp_path / "in", lines)
        return run_job(model, source, output, raw=True, **{"max_tokens": 9} | settings)

    def interrupt():
        raise KeyboardInterrupt

    model, output = scripted_model(tmp_path / "model", chain(*"123456")), tmp_path / "out"
    lines = [{"prompt": "1"}, {"prompt": "5"}, "oops"]
    mended = [*lines[:2], {"prompt": "4"}]
    first = run(lines, max_tokens=3)
    with pytest.raises(OptionError, match=r"--max-tokens was 3 \(--retry may raise it\)"):
        run(lines)
    with pytest.raises(OptionError, match=r"changed on line 3 \(--retry"):
        run(mended, max_tokens=3)
    stopper = Silent()
    stopper.started = interrupt
    with pytest.raises(KeyboardInterrupt):
        run(mended, retry=True, observer=stopper)
    assert read(output) == first

    second = run(mended, retry=True)
    assert (list(map(text_of, second)), second[1]) == (["23456", "6", "56"], first[1])
    assert run(mended) == run(mended, retry=True) == second
    with pytest.raises(OptionError, match="--max-tokens was 9"):
        run(mended, max_tokens=3, retry=True)

    write(output, [*first, second[2]])  # as a kill in the middle of the retry leaves it
    assert run(mended) == [*first[:2], second[2]]
    write(output, [*first, second[2]])
    assert settled(run(mended, retry=True)) == settled(second)


def test_an_output_that_is_named_as_a_table_resumes_but_starts_no_job(tiny_folder, whole, tmp_path):
    source, output = write(tmp_path / "in", LINES), tmp_path / "res.CSV"
    with pytest.raises(OptionError, match="--table"):
        run_job(tiny_folder, source, output, **FLAGS)
    assert not output.exists()
    output.write_bytes(whole[0])
    assert len(run_job(tiny_folder, source, output, **FLAGS)) == len(LINES)
