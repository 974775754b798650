"""Prefixes come back from disk with the same bits, and whatever goes wrong there costs only a recompute."""

import errno
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest

from longstride import LLM, SamplingParams
from longstride.cache import disk, disk_folder, disk_pool
from longstride.cache.disk_folder import Folder
from longstride.cache.disk_pool import DiskBackedPool
from longstride.errors import OptionError
from longstride.loading.load import make_engine
from longstride.loading.options import EngineOptions
from tests.support.drafters import RandomTrees
from tests.support.engine import Rig, assert_idle, load, plain, scribble
from tests.support.hybrids import GEMMA3, QWEN35
from tests.support.models import random_model
from tests.support.tokens import EOS

KINDS = {"plain": {}, "windows": GEMMA3 | {"sliding_window": 40}, "recurrent": QWEN35}
TEXT = random.Random(0).choices(range(256), k=300)
OTHER = random.Random(1).choices(range(256), k=300)
PARAMS = SamplingParams(max_tokens=8, ignore_eos=True, seed=1, logprobs=2)


@pytest.fixture(scope="module", params=KINDS)
def folder(request, tmp_path_factory):
    return random_model(tmp_path_factory.mktemp(request.param), **KINDS[request.param])


@pytest.fixture(scope="module")
def model(folder, tmp_path_factory):
    return load(folder, disk_cache=tmp_path_factory.mktemp("unused"))


@pytest.fixture(scope="module")
def reference(folder):
    return load(folder)


@pytest.fixture
def whole(model):
    """How much of TEXT can come back: up to its last state, or its last full page."""
    return 299 if model.program.states else 288


@pytest.fixture
def start(model, reference, tmp_path):
    """Starts an engine with nothing in memory, after a clean exit of the one before."""
    engines = []

    def start(*drafters, size="10GB", pages=None):
        while engines:
            engines.pop().close()
        rig = Rig(model, *drafters)
        engine = make_engine(model, EngineOptions(drafters="none", disk_cache=tmp_path, disk_cache_size=size))
        engine.speculator, engine.pool.size = rig.engine.speculator, pages or engine.pool.size
        rig.engine, rig.pool, rig.scheduler = engine, engine.pool, engine.scheduler
        engines.append(engine)

        def cached(prompt, **arguments):
            sequence = rig.run(prompt, PARAMS, **arguments)
            assert sequence.answer == plain(reference, prompt, PARAMS)
            return sequence.completion.cached_tokens

        rig.cached = cached
        return rig

    yield start
    while engines:
        engines.pop().close()


def entries(folder):
    return sorted((folder / "prefixes").iterdir(), key=lambda path: -path.stat().st_mtime_ns)


def block(monkeypatch, method):
    """Makes a method of the folder hang. Returns an event that says it has, and one that lets it go on."""
    reached, go, real = threading.Event(), threading.Event(), getattr(Folder, method)

    def blocked(*arguments):
        reached.set()
        go.wait(60)
        return real(*arguments)

    monkeypatch.setattr(Folder, method, blocked)
    return reached, go


def test_a_prefix_survives_a_restart(start, whole):
    assert start().cached(TEXT) == 0
    assert start().cached(TEXT) == whole


def test_a_prefix_survives_eviction(start, whole):
    rig = start(pages=10)
    assert [rig.cached(prompt) for prompt in (TEXT, OTHER, TEXT, OTHER)] == [0, 0, whole, whole]


def test_a_prompt_that_parts_from_an_old_one_finds_what_they_share(start, model):
    chat = [*TEXT[:104], EOS, *TEXT[104:]]
    start().cached(chat)
    assert start().cached([*chat[:110], *OTHER]) == (105 if model.program.states else 96)


def test_the_disk_goes_on_from_where_memory_stops_and_leaves_every_window_whole(start, whole):
    start().cached(TEXT)
    rig = start()
    rig.cached(TEXT[:42])
    assert rig.cached(TEXT) == whole
    for length in (50, 64, 100, 270):
        rig.cached([*TEXT[:length], 1, 2])


def test_samples_restore_their_prompt_once(start, reference, whole, monkeypatch):
    start().cached(TEXT)
    rig, names, read = start(), [], Folder.read
    monkeypatch.setattr(Folder, "read", lambda self, name, size: names.append(name) or read(self, name, size))
    samples = [rig.add(TEXT, PARAMS, sample=sample) for sample in range(4)]
    rig.finish()
    assert len(names) == len(set(names)) and min(sample.cached_tokens for sample in samples) == whole
    assert [one.answer for one in samples] == [plain(reference, TEXT, PARAMS, sample=n) for n in range(4)]


def test_salts_stay_apart(start, whole):
    start().cached(TEXT, salt="alice")
    rig = start()
    assert [rig.cached(TEXT, salt=salt) for salt in (None, "", "bob", "alice")] == [0, 0, 0, whole]


DAMAGE = {
    "torn": lambda data, other: data[: len(data) // 2],
    "a bit": lambda data, other: bytes([data[0] ^ 1]) + data[1:],
    "zeros": lambda data, other: bytes(len(data)),
    "another's": lambda data, other: other,
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("every", [1, 3])
def test_damaged_entries_are_computed_and_written_again(start, tmp_path, whole, damage, every):
    start().cached(TEXT)
    start()
    files = {path: path.read_bytes() for path in entries(tmp_path)}
    for path in list(files)[::every]:
        others = [data for other, data in files.items() if other != path]
        alike = min(others, key=lambda data: abs(len(data) - len(files[path])))
        path.write_bytes(DAMAGE[damage](files[path], alike))
    assert start().cached(TEXT) < (whole if every > 1 else 1)
    assert start().cached(TEXT) == whole


def test_a_full_disk_warns_once_and_leaves_nothing_behind(start, tmp_path, monkeypatch, caplog):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(disk_folder, "_trailer", full)  # in the middle of each file
    assert [start().cached(TEXT) for _ in range(2)] == [0, 0]
    start()
    assert not entries(tmp_path) and caplog.text.count("No space left") == 2


def test_the_size_is_kept_and_the_least_recently_used_go_first(start, tmp_path, whole):
    start().cached(TEXT)
    start()
    size = int(2.6 * sum(path.stat().st_size for path in entries(tmp_path)))
    (stranger := tmp_path / "prefixes" / "notes.txt").touch()
    rig = start(size=size)
    for prompt in (OTHER, TEXT, OTHER[::-1]):  # memory serves TEXT, which counts as a use on disk too
        rig.cached(prompt)
        rig.engine.disk.flush()
        assert sum(path.stat().st_size for path in entries(tmp_path)) <= size
    rig = start()
    assert rig.cached(TEXT) == whole and rig.cached(OTHER) < whole and stranger.exists()


def test_steps_go_on_while_the_disk_hangs_on_a_write(start, whole, monkeypatch):
    reached, go = block(monkeypatch, "write")
    rig = start(pages=10)
    assert [rig.cached(prompt) for prompt in (TEXT, OTHER, TEXT)] == [0, 0, whole]
    assert reached.wait(60)
    go.set()
    assert start().cached(OTHER) == whole


@pytest.mark.parametrize("then", ["arrives", "is cancelled", "is given up"])
def test_streams_go_on_while_the_disk_hangs_on_a_read(start, reference, whole, monkeypatch, then):
    start().cached(TEXT)
    rig = start()
    reached, go = block(monkeypatch, "read")
    waiting = rig.add(TEXT, PARAMS)
    while not reached.is_set():
        rig.step()
    stream = rig.add([1, 2, 3], max_tokens=20, ignore_eos=True)
    rig.step(20)
    assert stream.ended and waiting.cursor == 0
    if then == "is given up":
        monkeypatch.setattr(disk_pool, "PATIENCE_SECONDS", 0)
        rig.finish()
    elif then == "is cancelled":  # its pages are another's by the time that the reads return
        rig.engine.remove(waiting)
        waiting = rig.add(OTHER, PARAMS)
        while not waiting.cursor:
            rig.step()
    go.set()
    rig.finish()
    assert waiting.cached_tokens == (whole if then == "arrives" else 0)
    assert waiting.answer == plain(reference, waiting.request.prompt, PARAMS)


def test_only_one_request_waits_for_a_disk_that_has_stopped(start, whole, monkeypatch):
    for prompt in (TEXT, OTHER):
        start().cached(prompt)
    rig = start()
    _, go = block(monkeypatch, "has")
    with monkeypatch.context() as patch:
        patch.setattr(disk_pool, "PATIENCE_SECONDS", 0)
        assert rig.cached(TEXT) == 0
    second = rig.add(TEXT[::-1], PARAMS)
    rig.step()
    assert second.cursor > 0
    rig.finish()
    go.set()
    rig.pool.overdue.wait(60)
    assert rig.cached(OTHER) == whole


def test_a_request_waits_its_turn_at_a_disk_that_is_slow_but_working(start, whole, monkeypatch):
    monkeypatch.setattr(disk, "_READERS", 1)
    for prompt in (TEXT, OTHER):
        start().cached(prompt)
    rig, clock, read = start(), SimpleNamespace(now=0, time_ns=disk.time.time_ns), Folder.read
    clock.monotonic, asked, allowed = lambda: clock.now, threading.Semaphore(0), threading.Semaphore(0)

    def slow(*arguments):
        asked.release()
        allowed.acquire(timeout=60)
        return read(*arguments)

    for module in (disk, disk_pool):
        monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr(Folder, "read", slow)
    sequences = [rig.add(prompt, PARAMS) for prompt in (TEXT, OTHER)]
    while not all(one.table.restore and one.table.restore._reading for one in sequences):
        rig.step()
    for _ in range(5):  # each read takes well under the patience, and together they take far more
        assert asked.acquire(timeout=60)
        clock.now += disk_pool.PATIENCE_SECONDS / 2
        rig.step()
        allowed.release()
    allowed.release(100)
    rig.finish()
    assert [one.cached_tokens for one in sequences] == [whole, whole]


def test_a_prefix_larger_than_the_folder_keeps_its_start(start, tmp_path, model):
    if model.program.states:
        pytest.skip("a recurrent model's prefix is of use only up to a state")
    start().cached(TEXT)
    start()
    size = int(0.8 * sum(path.stat().st_size for path in entries(tmp_path)))
    rig = start(size=size)
    rig.cached(OTHER)
    assert start(size=size).cached(OTHER) >= 128


@pytest.mark.parametrize("seed", range(3))
def test_nothing_on_the_way_to_or_from_disk_changes_an_answer(start, reference, tmp_path, seed, monkeypatch):
    rng, texts, restored = random.Random(seed), [TEXT[:200], OTHER[:90]], []
    adopt = DiskBackedPool.adopt
    monkeypatch.setattr(DiskBackedPool, "adopt", lambda *arguments: restored.append(adopt(*arguments)))
    for _ in range(4):
        rig, expected = start(RandomTrees(rng), pages=rng.choice([12, 30])), {}
        for path in entries(tmp_path):
            if rng.random() < 0.05:
                path.write_bytes(bytes(path.stat().st_size))
        for _ in range(8):
            prompt = rng.choice(texts)[: rng.randint(40, 260)] + rng.choices(
                [1, 2, EOS], k=rng.randint(1, 40)
            )
            answer = plain(reference, prompt, PARAMS)
            texts.append(prompt + answer.token_ids)
            expected[rig.add(prompt, PARAMS, truth=answer.token_ids)] = answer
            rig.step(rng.randrange(8))
            if rig.scheduler.running and rng.random() < 0.3:
                rig.scheduler.remove(paused := rng.choice(rig.scheduler.running))
                rig.engine.add(paused)
        rig.finish()
        assert [sequence.answer for sequence in expected] == list(expected.values())
    assert restored


def complete(folder, cache, prompt=TEXT, params=PARAMS, **options):
    with LLM(folder, threads=1, disk_cache=cache, **options) as llm:
        return llm.complete(prompt, params)[0]


def test_a_draft_model_s_cache_comes_back_too(folder, tmp_path, whole):
    model = load(folder, draft=folder, disk_cache=tmp_path)

    def run(read):
        scribble(model.draft.program)
        engine = make_engine(model, EngineOptions(drafters="model", draft=folder, disk_cache=tmp_path))
        drafter = engine.speculator._drafters[0].drafter
        subject = Rig(model).add(TEXT, PARAMS)
        while (state := drafter._state(subject)) is None:
            pass
        found = state.cursor
        while state.gap > 1:
            assert read or state.gap < 32
            drafter._run([state.reading(min(state.gap - 1, 100))])
        drafter._run([state.span(True, 0)])
        logits = model.draft.program.logits.array()[0].tobytes()
        drafter.release(subject)
        assert_idle(drafter.pool)
        engine.close()
        return found, logits

    (cold, expected), (warm, logits) = run(read=True), run(read=False)
    assert (cold, warm, logits) == (0, whole, expected)


def test_only_the_same_model_in_the_same_formats_hits(tiny_folder, tmp_path):
    copy, cache = shutil.copytree(tiny_folder, tmp_path / "copy"), tmp_path / "cache"
    first, moved = complete(tiny_folder, cache), complete(copy, cache)
    assert (first.cached_tokens, moved.cached_tokens) == (0, 288) and moved.logprobs == first.logprobs
    assert complete(copy, cache, weights="q4").cached_tokens == 0
    assert complete(copy, cache, kv="f16").cached_tokens == 0

    weights = copy / "model.safetensors"
    before, data = weights.stat(), bytearray(weights.read_bytes())
    data[-4] ^= 1
    weights.write_bytes(data)
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert complete(copy, cache).cached_tokens == 0


def test_nothing_is_written_once_the_model_s_files_have_changed(tiny_folder, tmp_path):
    copy = shutil.copytree(tiny_folder, tmp_path / "copy")
    with LLM(copy, threads=1, disk_cache=tmp_path) as llm:
        (copy / "config.json").write_text("{}")
        llm.complete(TEXT, PARAMS)
    assert not entries(tmp_path)


def test_the_folder_is_private(tiny_folder, tmp_path):
    complete(tiny_folder, cache := tmp_path / "new" / "cache")
    (cache / "prefixes").chmod(0o777)
    complete(tiny_folder, cache)
    assert len(entries(cache)) == 9
    assert not any(path.stat().st_mode & 0o077 for path in (cache, *cache.rglob("*")))


def test_bad_options_are_refused(tiny_folder, tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "prefixes").symlink_to(tiny_folder)
    for cache in (tmp_path / "file", tmp_path, "", True):
        with pytest.raises(OptionError, match=r"disk.cache"):
            complete(tiny_folder, cache)
    with pytest.raises(OptionError, match="not a size"):
        complete(tiny_folder, tmp_path / "new", disk_cache_size="lots")


@pytest.mark.parametrize("killed", [False, True], ids=["an exit with no close", "a kill"])
def test_another_process_leaves_its_prefixes_for_one_that_is_running(tiny_folder, tmp_path, killed):
    program = f"""
import os, longstride
llm = longstride.LLM({str(tiny_folder)!r}, threads=1, disk_cache={str(tmp_path)!r})
llm.complete({TEXT}, longstride.SamplingParams(max_tokens=1))
if {killed}:
    llm._session.engine.disk.flush()
    os.kill(os.getpid(), {int(signal.SIGKILL)})
"""
    with LLM(tiny_folder, threads=1, disk_cache=tmp_path) as llm:
        assert subprocess.run([sys.executable, "-c", program], timeout=120).returncode == -9 * killed
        (result,) = llm.complete(TEXT, PARAMS)
    assert result.cached_tokens == 288 and result.logprobs == complete(tiny_folder, None).logprobs
