"""An encoder's first use, when none of its files is on the machine yet."""

import pytest

from longstride import LLM, ModelError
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


def test_a_damaged_tokenizer_is_refused_before_the_weights(hub, embedder_folder):
    hub.files = files_of(embedder_folder) | {"tokenizer.json": b"{"}
    with pytest.raises(ModelError, match=r"not downloaded.*tokenizer\.json"):
        vector(MODEL)
    assert "model.safetensors" not in hub.downloads
