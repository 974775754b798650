"""`--draft auto`: which drafter is found, what is downloaded for it, and the memory that it may take."""

import json
import random
import shutil
from dataclasses import asdict, replace

import numpy as np
import pytest

from longstride import LLM, SamplingParams
from longstride.cache import PAGE_SLOTS
from longstride.checkpoints import open_checkpoint
from longstride.cluster.arguments import read_arguments
from longstride.cluster.loading import _prepare
from longstride.errors import LongstrideError, ModelError, OptionError
from longstride.loading import budget, pairing
from longstride.loading.heads import head_folder
from longstride.loading.load import load_model
from longstride.loading.options import EngineOptions
from longstride.loading.preparing import record_model
from longstride.loading.recording import open_target
from longstride.text import Tokenizer
from tests.batch.jobs import run_job, settled, write
from tests.checkpoints.gguf_files import random_gguf
from tests.checkpoints.mock_hub import MODEL, mock_hub, new_client
from tests.checkpoints.model_files import without
from tests.support import families
from tests.support.drafting import model_drafter
from tests.support.engine import Rig, load, plain
from tests.support.heads import GemmaPair, QwenPair
from tests.support.models import edit_tensors, random_model
from tests.training.test_format import write_head

SMALL = "owner/small"
WEIGHTS = "model.safetensors"
LANDMARKS = {"a": ord("a")}


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(scope="module", autouse=True)
def _fresh_client():
    with new_client():
        yield


@pytest.fixture
def small(tmp_path):
    return random_model(tmp_path / "small", seed=1, num_hidden_layers=1)


@pytest.fixture
def hub(tmp_path, monkeypatch, tiny_folder, small):
    """Has the tiny model, and a sibling that the table gives it."""
    monkeypatch.setenv("LONGSTRIDE_CACHE", str(tmp_path / "ours"))
    monkeypatch.setattr(pairing, "SIBLINGS", [pairing.Sibling(SMALL, 1000, LANDMARKS)])
    with mock_hub(tmp_path / "cache", monkeypatch) as server:
        server.files, server.others = files_of(tiny_folder), {SMALL: files_of(small)}
        yield server


@pytest.fixture
def cached(hub):
    """The hub, once the sibling is on the machine."""
    open_checkpoint(SMALL, progress=False)
    hub.user_agents.clear()
    return hub


@pytest.fixture
def loud(capsys):
    """Loads a model, and returns it with the lines that were printed."""

    def loud(name, **options):
        capsys.readouterr()
        model = load_model(name, EngineOptions(threads=1, **options))
        return model, capsys.readouterr().err.splitlines()

    return loud


def keep_head(model, **changes):
    folder = head_folder(open_target(model, EngineOptions(), False).weights)
    folder.parent.mkdir(parents=True)
    return write_head(folder, **changes)


LLAMA3, QWEN2 = {"Ġthe": 279, "overy": 127890}, {"Ġthe": 279, "europ": 143830}


@pytest.mark.parametrize(
    ("tokens", "parameters", "expected"),
    [
        (LLAMA3, 7.5e9, None),
        (LLAMA3, 69.5e9, "meta-llama/Llama-3.2-1B-Instruct"),
        (QWEN2, 3.1e9, None),
        (QWEN2 | {"<think>": 151648}, 7.1e9, "Qwen/Qwen2.5-0.5B-Instruct"),
        (QWEN2 | {"<think>": 151667}, 4e9, None),
        (QWEN2 | {"<think>": 151667}, 7.6e9, "Qwen/Qwen3-0.6B"),
        ({"<start_of_turn>": 105}, 3.9e9, "google/gemma-3-270m-it"),
        ({"<|turn>": 105}, 30e9, None),
        ({"Ġthe": 279, "<|start_of_role|>": 100264}, 3.4e9, "ibm-granite/granite-4.0-350m"),
        ({"Ġthe": 279, "<|im_start|>": 100264}, 14e9, None),
        ({"[INST]": 3, "[ARGS]": 32}, 23e9, None),
        ({"[INST]": 3, "[ARGS]": 32}, 123e9, "mistralai/Ministral-3-3B-Instruct-2512"),
        ({"Ġthe": 322}, 15e9, None),
    ],
)
def test_siblings_go_by_vocabulary_and_size(tokens, parameters, expected):
    assert pairing.sibling_for(tokens.get, parameters) == expected


def test_smollm2s_own_tokenizer_pairs_only_the_largest(smol_model, smol_id):
    token_id = Tokenizer.from_folder(smol_model).token_id
    assert [pairing.sibling_for(token_id, size) for size in (135e6, 362e6, 1711e6)] == [None, None, smol_id]


def test_gemma_3_gets_no_assistant_though_its_hidden_size_is_the_same():
    assert pairing.assistant_for({"<|turn>": 105}.get, 2560) == "google/gemma-4-E4B-it-assistant"
    assert pairing.assistant_for({"<start_of_turn>": 105}.get, 2560) is None


def test_a_downloaded_model_brings_its_drafter_and_says_so(hub, loud):
    model, lines = loud(MODEL)
    assert model.drafter == SMALL and model.draft
    assert any(line.startswith(f"Fetching {SMALL} too") for line in lines)
    hub.user_agents.clear()
    assert loud(MODEL)[1] == [f"Drafting with {SMALL}. --draft none turns that off."]
    assert hub.user_agents == []


def test_a_model_on_the_machine_downloads_nothing_and_says_how(hub, loud, tiny_folder):
    assert load(MODEL, draft="none").draft is None
    assert f"{SMALL}/{WEIGHTS}" not in hub.downloads
    hub.user_agents.clear()
    for name in (MODEL, tiny_folder):
        model, lines = loud(name)
        assert model.draft is None
        assert lines == [f"For more speed, run once with --draft {SMALL}, to download it."]
    assert hub.user_agents == []
    load(tiny_folder, draft=SMALL)
    assert load(tiny_folder).drafter == SMALL


@pytest.mark.parametrize("options", [{"context": 100_000}, {"cache_memory": 1}], ids=str)
def test_a_download_brings_its_drafter_even_if_its_options_do_not_fit(hub, options):
    with pytest.raises(OptionError):
        load(MODEL, **options)
    assert load(MODEL).drafter == SMALL


def test_one_that_is_cached_without_its_tokenizer_says_how_to_get_it(cached, loud, tiny_folder):
    (open_checkpoint(SMALL).folder / "tokenizer.json").unlink()
    assert loud(tiny_folder)[1] == [f"For more speed, run once with --draft {SMALL}, to download it."]
    assert cached.user_agents == []
    load(tiny_folder, draft=SMALL)
    assert load(tiny_folder).drafter == SMALL


def test_a_gguf_fine_tune_pairs_with_no_request_and_keeps_its_answer(cached, tmp_path, capsys):
    file, params = random_gguf(tmp_path), SamplingParams(max_tokens=20, seed=0, ignore_eos=True)
    capsys.readouterr()
    with LLM(file, progress=False) as llm, LLM(file, drafters="none", progress=False) as alone:
        assert "model" in llm._session.engine.speculator.drafted
        assert llm.complete("Hi", params)[0].token_ids == alone.complete("Hi", params)[0].token_ids
    assert (cached.user_agents, capsys.readouterr().err) == ([], "")


@pytest.mark.parametrize(
    "options",
    [{"draft": "none"}, {"draft": None}, {"drafters": "none"}, {"drafters": "lookup"}, {"max_draft": 0}],
    ids=str,
)
def test_one_that_is_not_wanted_is_neither_fetched_nor_mentioned(hub, loud, options):
    model, lines = loud(MODEL, **options)
    assert model.draft is None
    assert not any(SMALL in text for text in (*lines, *hub.downloads))


def test_a_sibling_that_is_too_large_is_not_used(cached, loud, tiny_folder, monkeypatch):
    monkeypatch.setattr(pairing, "SIBLINGS", [pairing.Sibling(SMALL, 20_000, LANDMARKS)])
    model, lines = loud(tiny_folder)
    assert (model.draft, lines) == (None, [])


def other_vocabulary(files):
    tokenizer = json.loads(files["tokenizer.json"])
    tokenizer["model"]["vocab"] |= {"c": ord("b"), "b": ord("c")}
    return files | {"tokenizer.json": json.dumps(tokenizer).encode()}


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda hub: hub.others.clear(), "neither a folder here nor a model"),
        (lambda hub: hub.refusals.update({SMALL: (401, "GatedRepo")}), "is gated"),
        (lambda hub: hub.others.update({SMALL: other_vocabulary(hub.others[SMALL])}), "2 differ"),
    ],
    ids=["missing", "gated", "another vocabulary"],
)
def test_one_that_cannot_be_had_is_skipped_before_its_weights(hub, loud, spoil, reason):
    spoil(hub)
    model, lines = loud(MODEL)
    assert model.draft is None
    assert lines[-1].startswith(f"Not drafting with {SMALL}. ") and reason in lines[-1]
    assert f"{SMALL}/{WEIGHTS}" not in hub.downloads


def not_finite(tensors):
    name = "model.layers.0.mlp.up_proj.weight"
    return tensors | {name: np.full_like(tensors[name], np.nan)}


@pytest.mark.parametrize("fault", ["truncated", "not finite"])
def test_a_damaged_one_is_skipped(hub, loud, small, tiny_folder, fault):
    edit_tensors(small, not_finite)
    hub.others[SMALL][WEIGHTS] = (small / WEIGHTS).read_bytes()[: 5000 if fault == "truncated" else None]
    model, lines = loud(MODEL)
    assert model.draft is None and lines[-1].startswith(f"Not drafting with {SMALL}. ")
    assert plain(model, "Hi", max_tokens=5) == plain(load(tiny_folder, draft="none"), "Hi", max_tokens=5)
    with pytest.raises(LongstrideError, match=r"needs a draft model|up_proj"):  # unless it is insisted on
        load(MODEL, drafters="model")


def test_the_models_own_damage_is_still_an_error(cached, tmp_path):
    edit_tensors(folder := random_model(tmp_path / "damaged"), not_finite)
    with pytest.raises(ModelError, match="up_proj"):
        load(folder)


def test_naming_the_drafter_model_takes_the_sibling_even_beside_a_head(cached, tiny_folder):
    keep_head(tiny_folder)
    assert load(tiny_folder, drafters="model").drafter == SMALL


def test_a_path_is_never_a_keyword(cached, small, tiny_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = small.rename(tmp_path / "auto").relative_to(tmp_path)
    assert [load(tiny_folder, draft=d).drafter for d in ("auto", folder, "./auto")] == [
        SMALL,
        "auto",
        "./auto",
    ]


def test_a_trained_head_is_found_for_its_weights_and_comes_first(cached, tiny_folder, tmp_path):
    folder = keep_head(tiny_folder)
    model = load(shutil.copytree(tiny_folder, tmp_path / "moved"), weights="q4")
    assert (model.drafter, model.draft) == (str(folder), None) and model.head
    assert load(tiny_folder, draft="none").head is None
    assert load(random_model(tmp_path / "fine-tune", seed=5)).drafter == SMALL
    (folder / "config.json").unlink()  # as while it trains
    assert load(tiny_folder).drafter == SMALL


def test_a_head_from_a_later_release_gives_way_to_the_sibling(cached, loud, tiny_folder):
    keep_head(tiny_folder, format=2)
    model, lines = loud(tiny_folder)
    assert model.drafter == SMALL and "Upgrade Longstride" in lines[0]


def test_the_cache_folder_follows_xdg(tiny_folder, tmp_path, monkeypatch):
    weights = open_target(tiny_folder, EngineOptions(), False).weights
    monkeypatch.delenv("LONGSTRIDE_CACHE")
    monkeypatch.setenv("HOME", str(tmp_path))
    for value, expected in ((str(tmp_path / "xdg"), "xdg"), ("relative", ".cache")):
        monkeypatch.setenv("XDG_CACHE_HOME", value)
        assert head_folder(weights) == tmp_path / expected / "longstride/heads/d2c76e5a089364f9"


def test_gemma_4_brings_its_assistant(hub, tmp_path, monkeypatch):
    folder, options = GemmaPair(families.make("gemma4")).save(tmp_path / "gemma")
    monkeypatch.setattr(pairing, "GEMMA4_LANDMARKS", LANDMARKS)
    monkeypatch.setattr(pairing, "ASSISTANTS", {64: "owner/assistant"})
    hub.files, hub.others["owner/assistant"] = files_of(folder), files_of(options["draft"])
    for name in (MODEL, folder):
        model = load(name)
        assert (model.drafter, model.draft) == ("owner/assistant", None) and model.head


def test_a_model_with_its_own_head_needs_no_sibling(cached, loud, tmp_path):
    model, lines = loud(QwenPair(families.make("qwen3.5")).save(tmp_path / "qwen")[0])
    assert model.head and (model.draft, lines) == (None, [])


@pytest.mark.parametrize("options", [{}, {"context": 256}, {"cache_memory": 150_000}], ids=str)
@pytest.mark.parametrize("kind", ["draft model", "head"])
def test_it_never_costs_context(cached, tiny_folder, monkeypatch, kind, options):
    if kind == "head":
        keep_head(tiny_folder)
    used = set()
    for spare in range(300_000, 1_300_000, 100_000):
        monkeypatch.setattr("longstride.machine.available_memory", lambda n=spare: budget._WORKING_BYTES + n)
        model, alone = load(tiny_folder, **options), load(tiny_folder, draft="none", **options)
        assert model.context == alone.context
        if "cache_memory" not in options:
            assert model.program.store.pages == alone.program.store.pages
        used.add(model.drafter is not None)
    assert used == ({False} if "cache_memory" in options else {False, True})


def test_a_cache_of_a_given_size_is_shared_if_it_holds_a_context_for_both(cached, loud, tiny_folder):
    both = record_model(tiny_folder, EngineOptions(), False).footprint(EngineOptions())
    needed = 512 // PAGE_SLOTS * both.page_bytes
    assert load(tiny_folder, cache_memory=needed).drafter == SMALL
    model, [line] = loud(tiny_folder, cache_memory=needed - 1)
    assert (model.draft, model.context) == (None, 512) and "does not fit in memory" in line


def test_a_draft_model_stays_within_the_machines_memory():
    rng, outcomes = random.Random(0), set()
    for _ in range(500):
        sizes = {
            "weight_bytes": rng.randrange(1 << 32),
            "page_bytes": rng.randrange(1, 1 << 22),
            "window_page_bytes": rng.choice([0, 1 << 20]),
            "state_bytes": rng.choice([0, 1 << 26]),
        }
        extra = {name: -(-size // rng.randint(1, 10)) for name, size in sizes.items()}
        alone = budget.Footprint(**sizes, most_window_pages=40 * bool(sizes["window_page_bytes"]))
        both = replace(alone, **{name: sizes[name] + extra[name] for name in sizes})
        available = sizes["weight_bytes"] + (1 << 29) + rng.randrange(1 << 33)
        own = budget.fit(EngineOptions(), **asdict(alone), max_positions=1 << 17, available=available)
        if fitted := budget.add_draft_model(own, alone, both, available):
            assert replace(fitted, draft_pages=None) == own
            cache = fitted.draft_pages * (extra["page_bytes"] + extra["window_page_bytes"])
            taken = extra["weight_bytes"] + cache + own.states * extra["state_bytes"]
            assert 2 * taken <= available - alone.total(own)
        outcomes.add(fitted and fitted.draft_pages == own.pages)
    assert outcomes == {None, False, True}


def test_a_draft_model_with_few_pages_sits_out_long_requests(cached, tiny_folder, monkeypatch, caplog):
    monkeypatch.setattr(budget, "add_draft_model", lambda own, *_: replace(own, draft_pages=4))
    model, params = load(tiny_folder), SamplingParams(max_tokens=150, seed=0, ignore_eos=True)
    assert model.draft.program.store.pages == 4 < model.program.store.pages
    prompts = [[1, 2, 3], list(range(200))]
    answers = [plain(model, prompt, params) for prompt in prompts]
    rig = Rig(model, model_drafter(model)[0])
    assert [rig.run(prompt, params).answer for prompt in prompts] == answers
    assert rig.speculator.drafted["model"] > 0 and not caplog.records


def test_a_batch_job_brings_the_drafter_and_its_records_do_not_depend_on_it(hub, tmp_path):
    source = write(tmp_path / "in.jsonl", [{"prompt": "Hi"}])
    outputs = [
        run_job(MODEL, source, tmp_path / draft, engine={"drafters": "auto", "draft": draft}, max_tokens=8)
        for draft in ("auto", "none")
    ]
    assert f"{SMALL}/{WEIGHTS}" in hub.downloads
    assert settled(outputs[0]) == settled(outputs[1])


def test_replicas_get_it_only_if_each_share_of_the_memory_holds_it(cached, tiny_folder, monkeypatch):
    monkeypatch.setattr("longstride.machine.available_memory", lambda: 2 * (budget._WORKING_BYTES + 300_000))
    assert [_prepare(str(tiny_folder), EngineOptions(), count).draft for count in (1, 2)] == ["auto", "none"]
    assert [read_arguments(given)[1].draft for given in ({}, {"draft": None})] == ["auto", None]


def test_a_revision_is_the_models_and_not_its_drafters(hub, tmp_path):
    old = files_of(random_model(tmp_path / "old", max_position_embeddings=128))
    hub.tags = {"v1": ("ab" * 20, old)}
    with LLM(MODEL, revision="v1", progress=False) as llm:
        assert (llm.context, llm._session.model.drafter) == (128, SMALL)
    source = write(tmp_path / "in.jsonl", [{"prompt": "Hi"}])
    run_job(MODEL, source, tmp_path / "out", engine={"revision": "v1"}, max_tokens=2)
    assert hub.downloads.count(WEIGHTS) == 1


@pytest.mark.parametrize("revision", ["", "../other", "/etc", "a b", "a\0", 7])
def test_a_revision_that_is_no_name_is_refused(revision):
    with pytest.raises(OptionError, match="revision must be a branch, a tag or a commit"):
        EngineOptions(revision=revision)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda files: without(files, "tokenizer.json"), "no tokenizer.json"),
        (lambda files: files | {"tokenizer.json": b"{}"}, "Cannot read .*tokenizer.json"),
        (lambda files: files | {"generation_config.json": b"{"}, "generation_config.json is not valid JSON"),
    ],
    ids=["no tokenizer", "a bad tokenizer", "bad stop tokens"],
)
def test_a_model_that_cannot_be_run_is_refused_before_its_weights(hub, spoil, message):
    hub.files = spoil(hub.files)
    with pytest.raises(ModelError, match=message):
        load(MODEL)
    assert WEIGHTS not in hub.downloads


def test_a_gguf_with_an_unknown_tokenizer_is_refused_before_its_download(hub, tmp_path):
    hub.files = {"m-Q8_0.gguf": random_gguf(tmp_path, metadata={"tokenizer.ggml.pre": "new"}).read_bytes()}
    with pytest.raises(ModelError, match="unknown pre-tokenizer 'new'"):
        load(MODEL)
    assert hub.downloads == []
