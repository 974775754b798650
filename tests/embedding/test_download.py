"""An encoder's first use, when none of its files is on the machine yet."""

import pytest
from huggingface_hub import constants, hf_hub_download

from longstride import LLM, ModelError
from longstride.checkpoints import layout
from longstride.models import registry
from tests.checkpoints.mock_hub import MODEL, mock_hub
from tests.embedding.test_gguf import convert
from tests.support.encoders import make_encoder, write_stages


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with mock_hub(tmp_path / "cache", monkeypatch) as running:
        yield running


def files_of(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def vector(model):
    with LLM(model, threads=1, progress=False) as llm:
        assert llm.adapters == []
        return llm.embed("ab").tolist()


@pytest.mark.parametrize("is_gguf", [False, True])
def test_a_download_gives_the_folders_vector(hub, tmp_path, is_gguf):
    make_encoder(folder := tmp_path / "source", "bert", hidden_size=64, intermediate_size=96)
    hub.files = files_of(write_stages(folder, "cls", "Normalize"))
    if is_gguf:
        hub.files = {"model-F32.gguf": convert(folder, "bert", "cls").read_bytes()}
    assert vector(MODEL) == vector(folder)


@pytest.mark.parametrize("lacking", [layout.MODULES, layout.PIPELINE_CONFIG])
def test_what_another_tool_cached_without_its_stages_is_completed_or_refused(
    hub, embedder_folder, monkeypatch, lacking
):
    hub.files, hub.has_trees = files_of(embedder_folder), False
    for file in hub.files.keys() - {lacking}:
        hf_hub_download(MODEL, file)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ModelError, match=f"cached without .*{lacking}.*Unset HF_HUB_OFFLINE"):
        vector(MODEL)
    for is_offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        assert vector(MODEL) == vector(embedder_folder)


def test_an_encoder_that_has_no_stages_runs_offline(hub, tmp_path, monkeypatch, caplog):
    make_encoder(folder := tmp_path / "source", "bert")
    hub.files, hub.has_trees = files_of(folder), False
    online = vector(MODEL)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert vector(MODEL) == online
    assert "cached without" not in caplog.text
    assert set(layout.ENCODER_TYPES) == set(registry._ENCODERS)


def test_a_damaged_tokenizer_is_refused_before_the_weights(hub, embedder_folder):
    hub.files = files_of(embedder_folder) | {"tokenizer.json": b"{"}
    with pytest.raises(ModelError, match=r"not downloaded.*tokenizer\.json"):
        vector(MODEL)
    assert "model.safetensors" not in hub.downloads
