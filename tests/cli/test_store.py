"""`pull`, `list`, `rm` and `serve --all`, on a cache of their own and a Hub on loopback."""

import asyncio
import shutil
from contextlib import closing

import pytest
from typer.testing import CliRunner

from longstride.checkpoints import hub_cache
from longstride.cli.app import app
from longstride.cluster.replica import Replica
from longstride.errors import LongstrideError, ModelError
from longstride.loading import pairing
from longstride.loading.local import local_models
from longstride.loading.options import EngineOptions
from longstride.session.models import Models
from tests.checkpoints.gguf_files import random_gguf
from tests.checkpoints.mock_hub import MODEL, mock_hub, new_client
from tests.drafters.test_automatic import LANDMARKS, SMALL, files_of
from tests.support.models import random_model

GGUF = "owner/tiny-GGUF"


@pytest.fixture(scope="module")
def others(tmp_path_factory):
    small = random_model(tmp_path_factory.mktemp("small"), seed=1, num_hidden_layers=1)
    gguf = random_gguf(tmp_path_factory.mktemp("gguf")).read_bytes()
    with new_client():
        yield {SMALL: files_of(small), GGUF: {"m-Q4_0.gguf": gguf, "m-Q8_0.gguf": gguf + bytes(32)}}


@pytest.fixture
def hub(tmp_path, monkeypatch, tiny_folder, others):
    monkeypatch.setenv("LONGSTRIDE_CACHE", str(tmp_path / "ours"))
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    monkeypatch.setattr(pairing, "SIBLINGS", [pairing.Sibling(SMALL, 1000, LANDMARKS)])
    with mock_hub(tmp_path / "cache", monkeypatch) as server:
        server.files, server.others = files_of(tiny_folder), others
        yield server


def run(line, answer=None):
    return CliRunner().invoke(app, line.split(), answer, catch_exceptions=False)


def listed():
    return [line.split()[0] for line in run("list").stdout.splitlines()[1:]]


def test_pull_fetches_the_drafter_even_of_a_cached_model(hub):
    assert (listed(), "longstride pull" in run("list").stderr) == ([], True)
    run(f"pull {MODEL} --draft none")
    assert listed() == [MODEL]
    run(f"pull {MODEL}")
    assert (listed(), hub.downloads.count("model.safetensors")) == ([SMALL, MODEL], 1)


def test_a_replica_fetches_the_drafter_too(hub):
    with closing(Replica("one", MODEL, EngineOptions(threads=1)).session) as session:
        assert session.model.drafter == SMALL


def test_pull_brings_a_model_up_to_date_or_says_that_it_could_not(hub, caplog):
    run(f"pull {MODEL} --draft none")
    hub.commit = "ab" * 20
    run(f"pull {MODEL} --draft none")
    assert hub_cache.cached_weights(MODEL, None).name == hub.commit
    hub.stop()
    assert run(f"pull {MODEL} --draft none").exit_code == 0
    assert "could not be asked for a newer" in caplog.text


def test_list_leaves_out_what_cannot_be_run_and_makes_no_request(hub):
    for name in (MODEL, f"{GGUF}:Q4_0"):
        run(f"pull {name}")
    (hub_cache.cached_weights(SMALL, None) / "config.json").write_text('{"model_type": "t5"}')
    hub_cache.repository_folder("owner/empty").mkdir()
    hub.user_agents.clear()
    assert (listed(), hub.user_agents) == ([MODEL, f"{GGUF}:Q4_0"], [])


def test_rm_asks_first_and_deletes_only_what_is_named(hub):
    names = [MODEL, f"{GGUF}:Q4_0", f"{GGUF}:Q8_0"]
    for name in names:  # every repository here has the same commit, as forks do
        run(f"pull {name}")
    for answer in ("n\n", "\n", ""):
        result = run(f"rm {MODEL}", answer)
        assert (result.exit_code, "Other programs" in result.stderr, listed()) == (1, True, [SMALL, *names])
    assert (run(f"rm {MODEL}", "y\n").exit_code, hub_cache.repository_folder(MODEL).exists()) == (0, False)
    run(f"rm --yes {GGUF}:q4_0")
    assert listed() == [SMALL, f"{GGUF}:Q8_0"]
    assert len(list(hub_cache.repository_folder(GGUF).glob("blobs/*"))) == 1


def test_rm_refuses_what_is_not_in_the_cache(hub, tmp_path):
    folder = random_model(tmp_path / "mine")
    run(f"pull {GGUF}:Q4_0 --draft none")
    for name in (folder, "..", "owner", MODEL, f"{GGUF}:Q4", f"{GGUF}:"):
        with pytest.raises(ModelError, match=r"not in the Hugging Face cache|It has Q4_0"):
            run(f"rm --yes {name}")
    assert (listed(), folder.exists()) == ([f"{GGUF}:Q4_0"], True)


def test_all_serves_what_runs_and_a_request_downloads_nothing(hub, capsys):
    async def load(name):
        async with models.use(name) as lease:
            return lease.session.name

    async def scenario():
        assert await load(f"{GGUF}:Q4_0") == f"{GGUF}:Q4_0"
        shutil.rmtree(hub_cache.repository_folder(MODEL))
        with pytest.raises(LongstrideError, match=f"longstride pull {MODEL}"):
            await load(MODEL)

    for name in (MODEL, f"{GGUF}:Q4_0"):
        run(f"pull {name}")
    (hub_cache.cached_weights(SMALL, None) / "tokenizer.json").write_text("{")
    hub.user_agents.clear()
    with closing(Models(EngineOptions(threads=1))) as models:
        models.open([], [model.name for model in local_models()])
        asyncio.run(scenario())
    assert (list(models.names), hub.user_agents) == ([MODEL, f"{GGUF}:Q4_0"], [])
    assert f"Leaving out {SMALL}" in capsys.readouterr().err
