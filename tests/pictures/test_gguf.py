"""Finding and reading a GGUF model's mmproj file. checks/ has every encoder, from llama.cpp's converter."""

import shutil

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file

from longstride import LLM, ModelError, OptionError, RequestError, SamplingParams
from longstride.checkpoints.gguf_model.naming import projectors
from longstride.loading.vision import Vision
from tests.batch import jobs
from tests.checkpoints.gguf_files import convert, write_gguf
from tests.checkpoints.mock_hub import MODEL, mock_hub, new_client
from tests.support.engine import Rig, load
from tests.support.models import random_model
from tests.support.ollama_store import add_model
from tests.support.vision import FAMILIES, data_url, file_of, noise, turn

CHAT, BRIEF = [turn(noise(50, 83), "What is it?")], SamplingParams(max_tokens=2, seed=0)
SETTINGS = {
    "embedding_length": 48,
    "feed_forward_length": 72,
    "block_count": 2,
    "attention.head_count": 2,
    "attention.layer_norm_epsilon": 0.01,
    "patch_size": 4,
    "image_size": 48,
    "preproc_image_size": 96,
    "projector.scale_factor": 4,
    "projection_dim": 64,
    "image_mean": list(FAMILIES["smolvlm"].processor.image_mean),
    "image_std": list(FAMILIES["smolvlm"].processor.image_std),
}


@pytest.fixture
def source(saved):
    return saved("smolvlm")[1]


@pytest.fixture
def model(source, tmp_path):
    """A Llama with the source's tokenizer, alone in its folder."""
    shutil.copy(source / "tokenizer.json", random_model(tmp_path / "text"))
    return convert(tmp_path / "text", "smol-F32.gguf")


def write_projector(source, path, *, swapped=False, **settings):
    names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 2), {}
    for name, values in load_file(source / "model.safetensors").items():
        if "vision_model" in name or "connector" in name:
            name = name.replace("fc1", "fc0").replace("fc2", "fc1").replace("fc0", "fc2") if swapped else name
            tensors[names.get_name(name, (".weight", ".bias"))] = values
    metadata = {f"clip.vision.{key}": value for key, value in (SETTINGS | settings).items()}
    return write_gguf(
        path, {"general.architecture": "clip", "clip.projector_type": "idefics3"} | metadata, tensors
    )


def vectors(model):
    """All that the encoder gives for the picture of CHAT."""
    [placement] = Rig(model).run(CHAT, BRIEF).request.pictures.placements
    return np.concatenate(model.vision.encoder.acquire(placement.picture, None).tiles.result())


@pytest.mark.parametrize("swapped", [False, True])
def test_the_file_beside_a_model_gives_its_sources_vectors(source, model, swapped):
    write_projector(source, model.with_name("mmproj-F32.gguf"), swapped=swapped)
    ours, expected = (vectors(load(each, weights="bf16")) for each in (model, source))
    np.testing.assert_allclose(ours, expected, atol=1e-4)  # the file has the mean and deviation in float32


def test_a_file_elsewhere_can_be_named_and_is_part_of_the_models_identity(source, model, tmp_path):
    paths = [
        write_projector(source, tmp_path / f"{swapped}.gguf", swapped=swapped) for swapped in (False, True)
    ]
    assert len({load(model, mmproj=path).vision.recording.digest() for path in paths}) == 2


def test_a_batch_job_notices_another_file_only_once_it_has_answered_a_picture(source, model, tmp_path):
    def run(*messages):
        lines = jobs.write(tmp_path / "in.jsonl", [{"messages": [each]} for each in messages])
        return jobs.run_job(model, lines, tmp_path / "out.jsonl", max_tokens=1)

    text, picture = turn("Hello"), turn("What?") | {"images": [data_url(file_of(noise(9, 9)))]}
    run(text)
    path = write_projector(source, model.with_name("mmproj-F32.gguf"))
    assert [record["error"] for record in run(text, picture)] == [None, None]
    assert len(run(text, picture)) == 2
    write_projector(source, path, swapped=True)
    with pytest.raises(OptionError, match="the vision encoder has changed"):
        run(text, picture)


@pytest.mark.parametrize("mmproj", ["auto", "none", "named"])
def test_the_hubs_file_is_fetched_only_for_a_model_that_will_use_it(
    source, model, tmp_path, monkeypatch, mmproj
):
    path = write_projector(source, tmp_path / "named")
    monkeypatch.chdir(tmp_path)
    with new_client(), mock_hub(tmp_path / "cache", monkeypatch) as hub:
        hub.files = {model.name: model.read_bytes(), "mmproj-F32.gguf": path.read_bytes()}
        load(model, draft=f"{MODEL}:F32")
        assert hub.downloads == [model.name]
        assert isinstance(load(f"{MODEL}:F32", mmproj=mmproj).vision, Vision) == (mmproj != "none")
        assert hub.downloads == [model.name, "mmproj-F32.gguf"][: 1 + (mmproj == "auto")]


def test_ollamas_store_has_the_file_as_a_layer(source, model, tmp_path, monkeypatch):
    path = write_projector(source, tmp_path / "elsewhere.gguf")
    add_model(tmp_path / "store", "library/seer/latest", model, projector=path.read_bytes())
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "store"))
    assert vectors(load("ollama:seer")).tobytes() == vectors(load(model, mmproj=path)).tobytes()


def test_another_models_file_is_refused_and_text_goes_on(source, model):
    path = write_projector(source, model.with_name("mmproj-F32.gguf"), projection_dim=96)
    with LLM(model) as llm:
        assert llm.chat([turn("Hello")], BRIEF)[0].token_ids
        with pytest.raises(RequestError, match="encoder of another model"):
            llm.chat(CHAT, BRIEF)
    causes = {path: "another model", model: "holds no vision encoder", path.with_name("absent"): "no file"}
    for named, cause in causes.items():
        with pytest.raises(ModelError, match=cause):
            LLM(model, mmproj=named)


def test_in_a_folder_of_several_models_a_file_goes_by_its_name():
    files = ["a-4b-Q4_K_M.gguf", "b-4b-Q8_0.gguf", "mmproj-a-4b-F16.gguf", "._mmproj-b-4b-F16.gguf"]
    assert projectors(files, files[0]) == ["mmproj-a-4b-F16.gguf"]
    assert projectors(files, files[1]) == []
