"""A run's time, its disk, its folder and its resuming."""

import errno
import json
import os
import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch

from longstride import LLM
from longstride.errors import LongstrideError, ModelError, OptionError, RequestError
from longstride.loading.recording import open_target
from longstride.protocols.cases import read_case
from longstride.training.folder import HeadFolder
from longstride.training.prompts import Prompts
from longstride.training.samples import CANDIDATES, Sample, SampleStore
from tests.checkpoints.gguf_files import random_gguf
from tests.support.engine import load
from tests.support.models import random_model, scripted_model
from tests.support.quantized import Scheme, quantized_model
from tests.training.runs import Sitting, contents, repeat_exactly, shorten_samples

TICKS = 60
WRITING, LEARNING = 20, 45  # ticks that fall in each part of a run
HEAD = {"config.json", "model.safetensors"}


@pytest.fixture(autouse=True)
def _short(monkeypatch):
    shorten_samples(monkeypatch)


@pytest.fixture(scope="module")
def _stopped(tiny_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stopped")
    with pytest.MonkeyPatch.context() as patch:
        shorten_samples(patch)
        repeat_exactly(patch)
        assert not Sitting(tiny_folder, folder, TICKS, stop_at=LEARNING).ended
    return folder


@pytest.fixture
def stopped(_stopped, tmp_path):
    """The folder of a run that was stopped while it learned."""
    return shutil.copytree(_stopped, tmp_path / "head")


def samples_in(folder):
    store = SampleStore(folder / "unfinished")
    return [store.read(entry) for entry in store.entries]


def test_with_no_folder_the_head_goes_where_the_model_finds_it(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("LONGSTRIDE_CACHE", str(tmp_path))
    assert not Sitting(tiny_folder, None, TICKS, stop_at=WRITING).ended
    assert load(tiny_folder).head is None
    sitting = Sitting(tiny_folder, None, TICKS)
    assert sitting.ended and sitting.resumed and sitting.folder.parent == tmp_path / "heads"
    model = load(tiny_folder)
    assert model.head and model.drafter == str(sitting.folder)


def test_it_keeps_its_time_and_leaves_only_the_head(tiny_folder, tmp_path):
    def nothing_is_published_early(_):
        assert not (tmp_path / "config.json").exists()

    sitting = Sitting(tiny_folder, tmp_path, TICKS, each_tick=nothing_is_published_early)
    assert sitting.ended and 0.9 * TICKS <= sitting.now <= TICKS
    head = contents(tmp_path)
    assert set(head) == HEAD
    config = json.loads(head["config.json"])
    assert (config["format"], config["target"]["name"]) == (1, str(tiny_folder))
    assert (config["training"]["tokens"], config["training"]["acceptance"]) == (sitting.rows, sitting.ending)
    assert Sitting(tiny_folder, tmp_path, TICKS).ending == "already done"
    assert contents(tmp_path) == head


def test_a_download_takes_none_of_the_time(tiny_folder, tmp_path, monkeypatch):
    class Downloading(Sitting):
        def __init__(self):
            monkeypatch.setattr("longstride.training.job.open_target", self.download)
            super().__init__(tiny_folder, tmp_path, TICKS, stop_at=TICKS + 5)

        def download(self, *arguments, **options):
            self.now += TICKS
            return open_target(*arguments, **options)

    assert Downloading().budget.spent < 10


def test_a_run_stopped_while_it_writes_keeps_its_samples_and_repeats_none(tiny_folder, tmp_path):
    assert not Sitting(tiny_folder, tmp_path, TICKS, stop_at=WRITING).ended
    before = contents(tmp_path / "unfinished")
    numbers = [sample.number for sample in samples_in(tmp_path)]
    again = Sitting(tiny_folder, tmp_path, TICKS, stop_at=LEARNING - WRITING)
    assert again.resumed and again.budget.spent >= LEARNING
    after = contents(tmp_path / "unfinished")
    assert all(after[name] == data for name, data in before.items() if name.startswith("samples"))
    later = [sample.number for sample in samples_in(tmp_path)]
    assert 0 < len(numbers) < len(later) == len(set(later))


def test_a_run_stopped_while_it_learns_goes_on_from_there(tiny_folder, tmp_path, stopped, monkeypatch):
    repeat_exactly(monkeypatch)
    whole = Sitting(tiny_folder, tmp_path / "whole", TICKS)
    again = Sitting(tiny_folder, stopped, TICKS)
    assert again.ended and again.now <= TICKS - LEARNING + 1
    assert again.rows == whole.rows
    assert again.losses[0] in whole.losses[1:]
    assert set(contents(stopped)) == HEAD


def test_a_run_that_is_killed_resumes_from_its_last_record(tiny_folder, tmp_path):
    def kill(sitting):
        if sitting.now == LEARNING:
            (tmp_path / "unfinished" / ".partial").write_bytes(b"half a file")
            raise SystemExit

    with pytest.raises(SystemExit):
        Sitting(tiny_folder, tmp_path, TICKS, each_tick=kill)
    rows = sum(len(sample.tokens) for sample in samples_in(tmp_path))
    again = Sitting(tiny_folder, tmp_path, TICKS)
    assert (again.ended, again.resumed, again.rows) == (True, True, rows)
    assert set(contents(tmp_path)) == HEAD


def test_a_kill_while_the_samples_are_deleted_leaves_none_for_good(stopped, monkeypatch):
    def unlink(path, **options):
        real(path, **options)
        if Path(path).name == "run.json":
            raise SystemExit

    real = os.unlink
    for number in range(20):  # so that one is likely to be listed after run.json
        (stopped / "unfinished" / f"samples-{number}").touch()
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(os, "unlink", unlink)
        HeadFolder(stopped).publish(b"", {"model_type": "longstride_head"})
    assert HeadFolder(stopped).finished_head() is not None
    assert set(contents(stopped)) == HEAD


def test_a_full_disk_is_named_and_spoils_nothing(tiny_folder, stopped, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = contents(stopped)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(LongstrideError, match=r"checkpoint\.pt: No space left.*the same command resumes"):
        Sitting(tiny_folder, stopped, TICKS, stop_at=2)
    assert contents(stopped) == before


def test_the_disk_limit_holds(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("longstride.training.job._CHECKPOINT_SECONDS", 1)
    limit, most = 4_200_000, 0

    def weigh(sitting):
        nonlocal most
        sizes = {path.name: path.stat().st_size for path in tmp_path.rglob("*")}
        most = max(most, sum(sizes.values()) + sizes.get("checkpoint.pt", 0))  # and its replacement
        sitting.now += 2000 * len(sitting.losses)

    sitting = Sitting(tiny_folder, tmp_path, 10_000, disk=limit, each_tick=weigh)
    assert sitting.ended
    assert 0.6 * limit < most <= limit


def test_a_resumed_run_counts_its_samples_against_the_disk_limit(tiny_folder, stopped):
    rows = 30_000
    shapes = {(rows,): np.int32, (rows, 64): np.float16, (rows, CANDIDATES): np.int32}
    SampleStore(stopped / "unfinished").add(Sample(999, False, *map(np.zeros, shapes, shapes.values())))
    with pytest.raises(OptionError, match=r"needs .* of disk, but --disk is"):
        Sitting(tiny_folder, stopped, TICKS, stop_at=1, disk=4_200_000)


def test_given_prompts_come_first_and_held_out_ones_are_never_trained_on(tiny_folder, tmp_path):
    prompts = [f"Question {number:02}?" for number in range(16)]
    Sitting(tiny_folder, tmp_path, 1000, stop_at=90, prompts=[*prompts, prompts[0]])
    asked = {True: [], False: []}
    for sample in samples_in(tmp_path):
        text = bytes(token for token in sample.tokens.tolist() if token < 128).decode()
        asked[sample.held_out] += [prompt for prompt in prompts if prompt in text]
    assert len(asked[True]) == 2
    assert sorted(asked[False]) == sorted(4 * list(set(prompts) - set(asked[True])))


def test_a_chat_that_ends_with_its_answer_is_answered_again(tiny_folder):
    model = load(tiny_folder, drafters="none")
    chat = [{"role": role, "content": "Hello"} for role in 2 * ("user", "assistant")]
    prompts = Prompts(model, [read_case({"messages": chat}, "line 1")])
    assert prompts.given(0) == model.tokenizer.encode_chat(chat[:-1])


def test_a_lines_stop_ends_its_own_answers_alone(tiny_folder):
    cases = [read_case({"prompt": "A", "stop": ["END"]}, "line 1"), read_case({"prompt": "B"}, "line 2")]
    prompts = Prompts(load(tiny_folder, drafters="none"), cases)
    stops = [list(prompts.answering(number, prompts.given(number)).params.stop or ()) for number in range(2)]
    assert sorted(stops) == [[], ["END"]]


def test_a_base_model_writes_its_own_text(tmp_path):
    assert Sitting(random_model(tmp_path / "model", template=None), tmp_path / "head", TICKS).ended


@pytest.mark.parametrize("kind", ["gguf", "gptq"])
def test_a_quantised_file_gets_a_head_that_its_source_refuses(tiny_folder, tmp_path, kind):
    if kind == "gguf":
        model = random_gguf(tmp_path, kind=gguf.GGMLQuantizationType.Q4_0)
    else:
        model, _ = quantized_model(tmp_path, Scheme("gptq"))
    assert Sitting(model, tmp_path / "head", 1).ended
    assert load(model, draft=tmp_path / "head").head is not None
    with pytest.raises(ModelError, match="whose weights were different"):
        load(tiny_folder, draft=tmp_path / "head")


def test_the_shortest_run_gives_a_head_without_waiting_for_whole_answers(tiny_folder, tmp_path):
    sitting = Sitting(tiny_folder, tmp_path, 0.001)
    assert sitting.ended and sitting.now < 32  # the tokens of one answer
    assert load(tiny_folder, draft=tmp_path).head is not None


@pytest.mark.parametrize("cause", ["ends at once", "small context"])
def test_a_model_that_gives_no_samples_is_given_up(tmp_path, monkeypatch, cause):
    monkeypatch.setattr("longstride.training.writer._MAX_TRIES", 40)
    if cause == "ends at once":
        model = scripted_model(tmp_path / "model", {}, template=None, bos=True)
        monkeypatch.setattr("longstride.training.prompts._FIRST_WORDS", ("",))
    else:
        model = random_model(tmp_path / "model", max_position_embeddings=19)
    with pytest.raises(LongstrideError, match="wrote too little"):
        Sitting(model, tmp_path / "head", TICKS, stop_at=10 * TICKS)


def test_a_run_resumes_only_as_it_began(tiny_folder, tmp_path, stopped):
    before = contents(stopped)
    with pytest.raises(OptionError, match="begun with other prompts"):
        Sitting(tiny_folder, stopped, TICKS, prompts=["Hello"])
    with pytest.raises(OptionError, match="begun with other model weights"):
        Sitting(random_model(tmp_path / "other", seed=1), stopped, TICKS)
    with HeadFolder(stopped).locked(), pytest.raises(LongstrideError, match="Another run is training"):
        Sitting(tiny_folder, stopped, TICKS)
    with pytest.raises(ModelError, match="its training has not ended"):
        LLM(tiny_folder, draft=stopped)
    assert contents(stopped) == before


@pytest.mark.parametrize("pattern", ["checkpoint.pt", "samples-*"])
def test_a_damaged_file_is_named_and_can_be_deleted(tiny_folder, stopped, pattern):
    damaged = next(stopped.rglob(pattern))
    damaged.write_bytes(damaged.read_bytes()[:1000])
    with pytest.raises(LongstrideError, match=f"{damaged.name} is damaged"):
        Sitting(tiny_folder, stopped, TICKS)
    damaged.unlink()
    assert Sitting(tiny_folder, stopped, TICKS).ended


def test_a_full_gpu_is_not_taken_for_a_damaged_checkpoint(tiny_folder, stopped, monkeypatch):
    def run_out(*_, **__):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(torch, "load", run_out)
    with pytest.raises(LongstrideError, match=r"GPU ran out of memory\. The same command resumes"):
        Sitting(tiny_folder, stopped, TICKS)


def test_training_ends_early_rather_than_learn_the_samples_by_heart(tiny_folder, stopped, monkeypatch):
    monkeypatch.setattr("longstride.training.learning.trainer._MAX_PASSES", 6)
    sitting = Sitting(tiny_folder, stopped, 100 * TICKS)
    assert sitting.ended and 0 < len(sitting.losses) < TICKS


def test_nothing_of_the_users_is_written_over(tiny_folder, tmp_path):
    notes = tmp_path / "unfinished" / "notes.txt"
    notes.parent.mkdir()
    notes.write_text("mine")
    for output, message in (
        (tiny_folder, "holds other files"),
        (tmp_path, "holds other files"),
        (notes, "is a file"),
    ):
        before = contents(tmp_path), contents(tiny_folder)
        with pytest.raises(OptionError, match=message):
            Sitting(tiny_folder, output, TICKS)
        assert (contents(tmp_path), contents(tiny_folder)) == before


@pytest.mark.parametrize(
    ("ticks", "settings", "error", "message"),
    [
        (0, {}, OptionError, "minutes must be a number above 0"),
        (float("nan"), {}, OptionError, "minutes must be a number above 0"),
        (TICKS, {"disk": 10**6}, OptionError, r"needs .* of disk, but --disk is"),
        (TICKS, {"prompts": ["Hi", "long " * 200]}, RequestError, "prompts.jsonl, line 2"),
    ],
    ids=["no time", "nan", "no disk", "long prompt"],
)
def test_bad_input_leaves_nothing_to_resume(tiny_folder, tmp_path, ticks, settings, error, message):
    with pytest.raises(error, match=message):
        Sitting(tiny_folder, tmp_path, ticks, **settings)
    assert contents(tmp_path) == {}
