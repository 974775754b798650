import errno
import os
import shutil
import subprocess
import sys
import time
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import (
    HfApi,
    constants,
    file_download,
    hf_hub_download,
    scan_cache_dir,
    try_to_load_from_cache,
)

from longstride.checkpoints import downloads, hub_cache, open_checkpoint
from longstride.errors import ModelError, OptionError
from tests.checkpoints.gguf_files import random_gguf
from tests.checkpoints.mock_hub import COMMIT, MODEL, mock_hub, new_client
from tests.checkpoints.model_files import (
    FIRST,
    INDEX,
    MATRIX,
    SECOND,
    as_json,
    layouts,
    sharded,
    single_file,
    without,
)

UNWANTED = ("pytorch_model.bin", "consolidated.safetensors", "onnx/config.json", "modeling.py", "README.md")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with mock_hub(tmp_path / "cache", monkeypatch) as server:
        server.files = sharded()
        yield server


@pytest.fixture(scope="module", autouse=True)
def fresh_client():
    with new_client():
        yield


@pytest.fixture
def waits(monkeypatch):
    """The seconds of each wait, none of which is taken."""
    seconds = []
    monkeypatch.setattr(time, "sleep", seconds.append)
    return seconds


@pytest.mark.parametrize("files", layouts())
def test_downloads_only_what_is_needed(hub, files):
    unwanted = [name for name in UNWANTED if "quantize_config.json" not in files or "safetensors" not in name]
    hub.files = files | dict.fromkeys(unwanted, b"unwanted")
    checkpoint = open_checkpoint(MODEL)
    assert checkpoint.name == MODEL
    assert checkpoint.tensor("matrix", (2, 3)).to_float32().tobytes() == MATRIX.tobytes()
    assert {path.name: path.read_bytes() for path in checkpoint.folder.iterdir()} == files
    assert set(hub.downloads) <= set(files)
    assert not any("torch" in agent or "agent/" in agent for agent in hub.user_agents)
    assert constants.HF_HUB_DISABLE_TELEMETRY


def test_named_chat_templates_are_fetched(hub):
    hub.files["additional_chat_templates/tool_use.jinja"] = b"{{ tools }}"
    folder = open_checkpoint(MODEL).folder
    assert (folder / "additional_chat_templates/tool_use.jinja").read_bytes() == b"{{ tools }}"


def test_other_tools_can_use_the_download(hub):
    folder = open_checkpoint(MODEL).folder
    assert try_to_load_from_cache(MODEL, "config.json") == str(folder / "config.json")
    assert scan_cache_dir(constants.HF_HUB_CACHE).warnings == []


@pytest.mark.parametrize("progress", [True, False])
def test_progress_goes_to_standard_error(hub, capsys, progress):
    open_checkpoint(MODEL, progress=progress)
    output = capsys.readouterr()
    assert output.out == ""
    assert output.err.startswith(f"Downloading {MODEL} (") if progress else output.err == ""


@pytest.mark.parametrize(
    "files", [*layouts(), without(single_file(), "tokenizer.json", "tokenizer_config.json")]
)
def test_cached_model_makes_no_request(hub, files):
    hub.files, checked = files, []
    folder = open_checkpoint(MODEL, check_config=checked.append).folder
    hub.user_agents.clear()
    assert open_checkpoint(MODEL, check_config=checked.append).folder == folder
    assert (hub.user_agents, len(checked)) == ([], 2)


def test_a_folder_does_not_import_the_client(hub):
    script = (
        "import sys; from longstride.checkpoints import open_checkpoint;"
        "print(open_checkpoint(sys.argv[1]).tensor_names, 'huggingface_hub' in sys.modules)"
    )
    command = [sys.executable, "-c", script, open_checkpoint(MODEL).folder]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.check_output(command, env=environment, text=True) == "['matrix', 'norm'] False\n"


def fill_as_the_last_release(files):
    """It cached no listing, and marked the tokenizer's files if the repository lacked them."""
    root = Path(constants.HF_HUB_CACHE, "models--owner--tiny")
    absent = {"tokenizer.json", "tokenizer_config.json"} - set(files)
    written = {f"snapshots/{COMMIT}/{name}": content for name, content in files.items()}
    written |= {f".no_exist/{COMMIT}/{name}": b"" for name in absent} | {"refs/main": COMMIT.encode()}
    for name, content in written.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)


@pytest.mark.parametrize(
    "files",
    [
        *layouts(),
        without(sharded(), "tokenizer_config.json"),
        without(sharded(), "chat_template.jinja") | {"tokenizer_config.json": as_json(chat_template="x")},
    ],
)
def test_the_last_releases_cache_makes_no_request(hub, files):
    fill_as_the_last_release(files)
    assert "norm" in open_checkpoint(MODEL)
    assert hub.user_agents == []


def test_the_last_releases_base_model_opens_offline_with_a_warning(hub, caplog):
    fill_as_the_last_release(without(sharded(), "chat_template.jinja", "generation_config.json"))
    hub.stop()
    checked = []
    assert "norm" in open_checkpoint(MODEL, check_config=checked.append)
    assert len(checked) == 1
    assert "without generation_config.json, chat_template.jinja" in caplog.text


def test_a_null_template_is_not_taken_for_one(hub):
    hub.files["tokenizer_config.json"] = as_json(chat_template=None)
    fill_as_the_last_release(without(hub.files, "chat_template.jinja"))
    open_checkpoint(MODEL)
    assert hub.downloads == ["chat_template.jinja"]


def test_a_base_model_from_a_mirror_without_listings_is_asked_about_once(hub):
    hub.files, hub.has_trees = without(sharded(), "chat_template.jinja", "generation_config.json"), False
    open_checkpoint(MODEL)
    hub.user_agents.clear()
    open_checkpoint(MODEL)
    assert hub.user_agents == []


def test_a_gap_is_filled_from_its_own_commit_and_is_no_download_of_the_model(hub):
    first = open_checkpoint(MODEL)
    (first.folder / "chat_template.jinja").resolve().unlink()
    hub.commit, hub.downloads = "ab" * 20, []
    second = open_checkpoint(MODEL)
    assert (second.folder, hub.downloads) == (first.folder, ["chat_template.jinja"])
    assert (first.downloaded, second.downloaded) == (True, False)


@pytest.mark.parametrize("revision", ["v1", "refs/pr/1", "ab" * 20])
def test_a_revision_is_fetched_once_and_kept_apart_from_main(hub, revision):
    old = sharded() | {"generation_config.json": as_json(eos_token_id=7)}
    hub.tags = dict.fromkeys(("v1", "refs/pr/1"), ("ab" * 20, old))

    def stop_tokens():
        checkpoints = (open_checkpoint(MODEL, revision=each) for each in (revision, None))
        return [checkpoint.generation_config.integer("eos_token_id") for checkpoint in checkpoints]

    assert stop_tokens() == [7, 2]
    hub.user_agents.clear()
    assert (stop_tokens(), hub.user_agents) == ([7, 2], [])


def test_an_unknown_revision_is_never_replaced_by_a_cached_one(hub):
    folder = open_checkpoint(MODEL).folder
    with pytest.raises(ModelError, match="has no revision 'v9'"):
        open_checkpoint(MODEL, revision="v9")
    with pytest.raises(OptionError, match="only a model on the Hub has revisions"):
        open_checkpoint(folder, revision="v9")


def test_every_request_outlasts_a_429(hub, gguf_files, waits):
    requests = count()
    hub.busy = lambda: None if next(requests) % 2 else {}
    hub.files |= gguf_files | {"config.json": hub.files["config.json"]}
    assert "norm" in open_checkpoint(MODEL)
    assert context("Q4_0") == 4
    hub.user_agents.clear()
    assert ("norm" in open_checkpoint(MODEL), context("Q4_0"), hub.user_agents) == (True, 4, [])


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        ({}, [1, 2, 4, 8, 16]),
        ({"Retry-After": "7"}, [7] * 5),
        ({"RateLimit": '"api";r=0;t=55'}, [55] * 5),
        ({"Retry-After": "86400"}, []),
    ],
)
def test_a_lasting_429_is_waited_for_as_it_asks_and_then_reported(hub, waits, headers, expected):
    hub.busy = lambda: headers
    with pytest.raises(ModelError, match=r"HTTP 429.*Try again later"):
        open_checkpoint(MODEL)
    assert waits == expected


@pytest.mark.parametrize("file", ["generation_config.json", "chat_template.jinja"])
def test_another_tools_download_is_completed_once_and_not_updated(hub, file):
    for name in without(hub.files, file):
        hf_hub_download(MODEL, name, revision=COMMIT)
    HfApi().resolve_revision(MODEL)
    hub.commit, hub.downloads = "ab" * 20, []
    assert (open_checkpoint(MODEL).folder.name, hub.downloads) == (COMMIT, [file])
    hub.user_agents.clear()
    assert (open_checkpoint(MODEL).folder.name, hub.user_agents) == (COMMIT, [])


def test_a_mirror_without_the_tree_route_will_do(hub):
    hub.has_trees = False
    folder = open_checkpoint(MODEL).folder
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == hub.files


def test_refused_model_costs_only_its_config(hub):
    def refuse(config):
        raise ModelError(f"unknown architecture {config.text('model_type')}")

    with pytest.raises(ModelError, match=r"^unknown architecture llama$"):
        open_checkpoint(MODEL, check_config=refuse)
    assert hub.downloads == ["config.json"]


def test_interrupted_download_continues(hub, monkeypatch):
    hub.refusals = {SECOND: (403, None)}
    with pytest.raises(ModelError, match="HTTP 403"):
        open_checkpoint(MODEL)
    with monkeypatch.context() as offline, pytest.raises(ModelError, match="only partly downloaded"):
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        open_checkpoint(MODEL)
    hub.refusals, hub.downloads = {}, []
    assert "norm" in open_checkpoint(MODEL)
    assert hub.downloads == [SECOND]


@pytest.mark.parametrize("file", sharded())
def test_gap_in_the_cache_is_refused_offline_and_filled_online(hub, monkeypatch, file):
    path = open_checkpoint(MODEL).folder / file
    path.resolve().unlink()
    with monkeypatch.context() as offline, pytest.raises(ModelError, match="only partly downloaded"):
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        open_checkpoint(MODEL)
    hub.downloads.clear()
    open_checkpoint(MODEL)
    assert (hub.downloads, path.read_bytes()) == ([file], hub.files[file])


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"config.json": b"{}", "pytorch_model.bin": b""}, "only pickle weights"),
        (sharded() | {"config.json": as_json(quantization_config={})}, "quantization_config"),
        (sharded() | {INDEX: as_json(weight_map={"a": "../a.safetensors"})}, "outside"),
        (sharded() | {"quant_config.json": as_json(version="GEMV")}, "'gemv' layout"),
        (without(sharded(), SECOND), f"lacks {SECOND}"),
    ],
)
def test_unusable_repository_is_refused_before_its_weights(hub, files, message):
    hub.files = files
    with pytest.raises(ModelError, match=message):
        open_checkpoint(MODEL)
    assert set(hub.downloads) <= {"config.json", "quant_config.json", INDEX}


@pytest.mark.parametrize("model", ["owner/typo", "owner/two--dashes"])
def test_unknown_id(hub, model):
    with pytest.raises(ModelError, match=f"{model} is neither a folder here nor a model.*spelling"):
        open_checkpoint(model)


def test_gated_repository(hub):
    hub.refusals = {"config.json": (401, "GatedRepo")}
    with pytest.raises(ModelError, match=r"is gated.*HF_TOKEN"):
        open_checkpoint(MODEL)


def test_no_network(hub):
    hub.stop()
    with pytest.raises(ModelError, match=r"neither a folder nor cached.*Check the network"):
        open_checkpoint(MODEL)


def test_offline_mode(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ModelError, match="Unset HF_HUB_OFFLINE"):
        open_checkpoint(MODEL)
    assert hub.user_agents == []


@pytest.mark.parametrize(
    ("quant", "revision", "absent"),
    [("", "v1", "revision v1"), (":Q4_0", None, "Q4_0"), (":Q4_0", "v1", "Q4_0 at revision v1")],
)
def test_offline_names_what_a_whole_cached_model_is_not(hub, monkeypatch, quant, revision, absent):
    open_checkpoint(MODEL)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ModelError, match=f"has no whole download of {absent}, and offline"):
        open_checkpoint(MODEL + quant, revision=revision)


def test_small_disk_is_refused_before_the_weights(hub, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=150))
    with pytest.raises(ModelError, match=r"needs \d+ B of disk.*150 B free.*HF_HOME"):
        open_checkpoint(MODEL)
    assert not {FIRST, SECOND} & set(hub.downloads)


@pytest.mark.parametrize(
    ("code", "message"), [(errno.ENOSPC, "disk filled up"), (errno.EROFS, "Cannot write")]
)
def test_failed_write(hub, monkeypatch, code, message):
    def fail(*arguments, **options):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(file_download, "http_get", fail)
    with pytest.raises(ModelError, match=f"{message}.*HF_HOME"):
        open_checkpoint(MODEL)


SPLIT = ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"]


@pytest.fixture(scope="module")
def gguf_files(tmp_path_factory):
    """Each model is known by its context."""
    folder = tmp_path_factory.mktemp("gguf")
    random_gguf(folder, "Q8_0/m-Q8_0.gguf", metadata={"llama.context_length": 8}, split_max_tensors=12)
    random_gguf(folder, "m-UD-Q4_0.gguf", metadata={"llama.context_length": 5})
    root = random_gguf(folder, "m-Q4_0.gguf", metadata={"llama.context_length": 4}).parent
    files = {path.relative_to(root).as_posix(): path.read_bytes() for path in root.rglob("*.gguf")}
    return files | {"config.json": b"unwanted"}


def context(quant="", **options):
    return open_checkpoint(f"{MODEL}:{quant}".rstrip(":"), **options).config.integer(
        "max_position_embeddings"
    )


@pytest.mark.parametrize(("quant", "files", "expected"), [("q4_0", ["m-Q4_0.gguf"], 4), ("Q8_0", SPLIT, 8)])
def test_gguf_fetches_one_quantisation_once(hub, gguf_files, quant, files, expected):
    hub.files = gguf_files | single_file()
    assert (context(quant), hub.downloads) == (expected, files)
    hub.user_agents.clear()
    assert (context(quant.swapcase()), hub.user_agents) == (expected, [])
    assert scan_cache_dir(constants.HF_HUB_CACHE).warnings == []


def test_gguf_comes_with_its_best_vision_encoder(hub, gguf_files):
    hub.files = gguf_files | {f"mmproj-{kind}.gguf": kind.encode() for kind in ("F32", "F16", "Q8_0")}
    assert (context("Q4_0"), sorted(hub.downloads)) == (4, ["m-Q4_0.gguf", "mmproj-F16.gguf"])


def test_a_vision_encoder_is_left_out_until_a_load_wants_it(hub, gguf_files, monkeypatch, caplog):
    hub.files = gguf_files | {"mmproj-F16.gguf": b"eyes"}
    open_checkpoint(f"{MODEL}:Q4_0", pictures=False)
    with downloads.forbidden():
        assert (context("Q4_0"), hub.downloads, caplog.text) == (4, ["m-Q4_0.gguf"], "")
    with monkeypatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        assert (context("Q4_0"), "without mmproj-F16.gguf" in caplog.text) == (4, True)
    assert (context("Q4_0"), hub.downloads) == (4, ["m-Q4_0.gguf", "mmproj-F16.gguf"])
    hub.user_agents.clear()
    assert (context("Q4_0"), hub.user_agents) == (4, [])
    assert scan_cache_dir(constants.HF_HUB_CACHE).warnings == []


def test_a_model_cached_for_text_gets_its_image_processors_settings(hub):
    hub.files["preprocessor_config.json"] = b"{}"
    settings = open_checkpoint(MODEL).folder / "preprocessor_config.json"
    settings.unlink()
    open_checkpoint(MODEL, pictures=False)
    assert not settings.exists()
    open_checkpoint(MODEL)
    assert settings.read_bytes() == b"{}"


def test_pull_adds_the_vision_encoder_to_a_model_that_came_without(hub, gguf_files):
    hub.files = gguf_files | {"mmproj-F16.gguf": b"eyes"}
    encoder = open_checkpoint(f"{MODEL}:Q4_0").folder / "mmproj-F16.gguf"
    encoder.resolve().unlink()
    encoder.unlink()
    with downloads.refreshing():
        assert (context("Q4_0"), encoder.read_bytes()) == (4, b"eyes")


def test_gguf_without_a_quantisation(hub, gguf_files, monkeypatch):
    hub.files = gguf_files
    with pytest.raises(ModelError, match=f"several GGUF models: Q8_0, Q4_0, UD-Q4_0.*{MODEL}:Q8_0"):
        context()
    hub.files = without(gguf_files, "m-Q4_0.gguf", "m-UD-Q4_0.gguf")
    assert (context(), hub.downloads) == (8, SPLIT)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert context() == 8


def test_a_cached_near_match_does_not_hide_the_exact_one(hub, gguf_files):
    hub.files = gguf_files
    assert (context("UD-Q4_0"), context("Q4_0")) == (5, 4)


def test_gguf_of_an_older_commit_opens_offline(hub, gguf_files):
    hub.files = gguf_files
    context("Q4_0")
    hub.commit = "ab" * 20
    context("Q8_0")
    hub.stop()
    assert (context("Q4_0"), context("Q8_0")) == (4, 8)


def test_gguf_of_a_revision_is_not_taken_from_another(hub, gguf_files):
    hub.files, hub.tags = gguf_files, {"v1": ("ab" * 20, {"m-Q4_0.gguf": gguf_files["m-UD-Q4_0.gguf"]})}
    assert (context("Q4_0"), context("Q4_0", revision="v1")) == (4, 5)
    hub.stop()
    assert (context("Q4_0"), context("Q4_0", revision="v1")) == (4, 5)
    with pytest.raises(ModelError, match="Check the network"):
        context("Q4_0", revision="v2")


def test_main_is_not_taken_from_a_revisions_snapshot(hub, gguf_files):
    hub.files, hub.tags = gguf_files, {"v1": ("ab" * 20, {"m-Q4_0.gguf": gguf_files["m-UD-Q4_0.gguf"]})}
    assert (context("Q4_0", revision="v1"), context("Q4_0")) == (5, 4)


def test_main_is_never_a_file_that_was_fetched_by_an_old_commit(hub, gguf_files):
    old = "ab" * 20
    hub.files, hub.tags = gguf_files, {"v1": (old, {"m-Q4_0.gguf": gguf_files["m-UD-Q4_0.gguf"]})}
    assert (context("Q8_0"), context("Q4_0", revision=old)) == (8, 5)
    with downloads.forbidden(), pytest.raises(ModelError, match="not wholly on this machine"):
        context("Q4_0")
    (hub_cache.repository_folder(MODEL) / "refs" / old).unlink()  # as another tool would have left it
    assert (context("Q4_0"), context("Q4_0", revision=old)) == (4, 5)


def test_interrupted_gguf_download_continues(hub, gguf_files):
    hub.files, hub.refusals = gguf_files, {SPLIT[1]: (403, None)}
    with pytest.raises(ModelError, match="HTTP 403"):
        context("Q8_0")
    hub.refusals, hub.downloads = {}, []
    assert (context("Q8_0"), hub.downloads) == (8, SPLIT[1:])


def test_unusable_gguf_is_refused_before_its_download(hub, gguf_files, monkeypatch, tmp_path):
    hub.files = without(gguf_files, SPLIT[1])
    hub.files["m-Q6_K.gguf"] = random_gguf(tmp_path, metadata={"llama.expert_count": 8}).read_bytes()
    hub.files["m-Q4_0.gguf"] = hub.files["m-Q4_0.gguf"].replace(b"llama", b"mamba")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=150))
    refusals = {
        "Q4_0": "'mamba'",
        "Q6_K": "mixture of experts",
        "Q8_0": f"lacks {SPLIT[1]}",
        "Q5_0": "It has Q8_0",
        "UD-Q4_0": "150 B free",
    }
    for quant, message in refusals.items():
        with pytest.raises(ModelError, match=message):
            context(quant)
    assert hub.downloads == []
