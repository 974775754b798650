"""Whatever happens to a model's files, while it loads or runs, there is the same answer or an error."""

import os
import shutil
import tracemalloc
from contextlib import closing

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file

from longstride import LLM, SamplingParams
from longstride.checkpoints import open_checkpoint
from longstride.checkpoints.gguf_model.header import read_header
from longstride.checkpoints.model_file import ModelFile, StoredArray
from longstride.checkpoints.packing import stack
from longstride.errors import GenerationError, ModelError
from longstride.identity import model_digest
from longstride.loading.load import pack_model
from longstride.loading.options import EngineOptions
from longstride.loading.preparing import record_model
from tests.checkpoints.gguf_files import random_gguf
from tests.checkpoints.matrices import RUNTIME
from tests.checkpoints.test_gguf_families import convert
from tests.support import families
from tests.support.engine import load
from tests.support.models import random_model
from tests.support.quantized import Scheme, quantized_model, write_tensors

TABLE = "model.embed_tokens_per_layer"
PROMPT = list(range(1, 200))
PARAMS = SamplingParams(max_tokens=6, ignore_eos=True, seed=1, logprobs=2)
CHANGED = "has changed since it was opened"


def write_in_place(path, data):
    """As `cp -p` would, of a file with the same times."""
    before = path.stat()
    with path.open("r+b") as file:
        file.write(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def overwrite(path):
    write_in_place(path, (np.fromfile(path, np.uint8) ^ 1).tobytes())


def truncate(path):
    os.truncate(path, 0)


def replace(path):
    (other := path.with_name("other")).write_bytes(b"another model")
    other.replace(path)


HARMLESS = [replace, os.unlink, os.utime, lambda path: path.rename(path.with_name("moved"))]


@pytest.fixture(scope="module", params=["safetensors", "compressed-tensors", "gguf"])
def gemma_source(request, tmp_path_factory):
    """The weights' file of a Gemma 4 with per-layer embeddings."""
    folder = tmp_path_factory.mktemp("gemma")
    families.save(families.make("gemma4, as E2B", hidden_size_per_layer_input=32), folder)
    if request.param == "compressed-tensors":
        scheme, tensors = Scheme(request.param), load_file(folder / "model.safetensors")
        parts = scheme.parts(scheme.round(tensors.pop(f"{TABLE}.weight")))
        tensors |= {f"{TABLE}.{part}": values for part, values in parts.items()}
        write_tensors(folder, tensors, quantization_config=scheme.config)
    return convert(folder, "gemma4") if request.param == "gguf" else folder / "model.safetensors"


@pytest.fixture
def weights(gemma_source, tmp_path):
    return shutil.copytree(gemma_source.parent, tmp_path / "model") / gemma_source.name


def name_of(weights):
    return weights if weights.suffix == ".gguf" else weights.parent


def answer(llm, prompt=PROMPT):
    (result,) = llm.complete(prompt, PARAMS)
    return result.token_ids, result.logprobs


@pytest.fixture(scope="module")
def expected(gemma_source):
    with LLM(name_of(gemma_source), threads=1) as llm:
        return answer(llm)


@pytest.mark.parametrize("change", [overwrite, truncate])
def test_a_changed_table_is_an_error_and_spoils_no_cache(weights, gemma_source, expected, tmp_path, change):
    with LLM(name_of(weights), threads=1, disk_cache=tmp_path) as llm:
        answer(llm, PROMPT[:70])
        llm._session.engine.disk.flush()
        change(weights)
        for _ in range(2):
            with pytest.raises(GenerationError, match=f"^{weights} {CHANGED}"):
                answer(llm)
        write_in_place(weights, gemma_source.read_bytes())
        assert answer(llm) == expected
    with LLM(name_of(gemma_source), threads=1, disk_cache=tmp_path) as llm:
        (result,) = llm.complete(PROMPT, PARAMS)
    assert result.cached_tokens >= 64 and (result.token_ids, result.logprobs) == expected


@pytest.mark.parametrize("change", HARMLESS)
def test_a_file_may_be_replaced_deleted_touched_or_moved(weights, expected, change):
    with LLM(name_of(weights), threads=1) as llm:
        change(weights)
        assert answer(llm) == expected


def test_a_changed_draft_model_changes_no_answer(weights, gemma_source, expected):
    with LLM(name_of(gemma_source), threads=1, draft=name_of(weights), drafters="model") as llm:
        truncate(weights)
        assert answer(llm) == expected


def other_model(kind, folder):
    if kind == "gguf":
        return random_gguf(folder, kind=gguf.GGMLQuantizationType.Q8_0)
    folder = random_model(folder) if kind == "floats" else quantized_model(folder, Scheme(kind))[0]
    return folder / "model.safetensors"


KINDS = ["floats", "gguf", "gptq", "awq", "compressed-tensors"]


@pytest.mark.parametrize("kind", KINDS)
def test_other_models_never_read_their_files_again(tmp_path, kind):
    weights = other_model(kind, tmp_path)
    with LLM(name_of(weights), threads=1) as llm:
        before = answer(llm)
    with LLM(name_of(weights), threads=1) as llm:
        truncate(weights)
        assert answer(llm) == before


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("change", [overwrite, truncate, replace])
def test_weights_that_change_while_they_load_are_refused(tmp_path, kind, change):
    weights, options = other_model(kind, tmp_path), EngineOptions(threads=1)
    recording = record_model(name_of(weights), options, progress=False)
    change(weights)
    with pytest.raises(ModelError, match=f"{weights} {CHANGED}"):
        pack_model(recording, options)


@pytest.mark.parametrize("file", ["config.json", "tokenizer.json", "chat_template.jinja"])
def test_settings_that_change_while_a_model_loads_are_refused(tmp_path, file):
    folder, options = random_model(tmp_path), EngineOptions(threads=1)
    recording = record_model(folder, options, progress=False)
    (folder / file).write_text("{}")
    for use in (lambda: pack_model(recording, options), lambda: model_digest(recording.checkpoint)):
        with pytest.raises(ModelError, match=f"{file} {CHANGED}"):
            use()


def test_a_header_that_is_cut_while_it_is_read_is_refused(tmp_path):
    file = ModelFile(path := random_gguf(tmp_path))
    os.truncate(path, 100)
    with pytest.raises(ModelError, match=CHANGED):
        read_header(file, "model")


def held_after(action):
    """The bytes that Python and NumPy hold while the result of `action` lives."""
    tracemalloc.start()
    try:
        kept = action()  # noqa: F841
        return tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


def test_the_table_is_not_held(tmp_path):
    families.save(families.make("gemma4, as E2B", hidden_size_per_layer_input=1024), tmp_path)
    with closing(open_checkpoint(tmp_path)) as checkpoint:
        size = checkpoint.tensor(f"{TABLE}.weight").data.size
    load(tmp_path)  # for its imports
    assert held_after(lambda: load(tmp_path)) < size / 4


@pytest.mark.parametrize("method", ["gptq", "awq", "compressed-tensors"])
def test_quantised_weights_are_not_held_once_they_are_packed(tmp_path, method):
    folder, _ = quantized_model(tmp_path, Scheme(method), hidden_size=256, intermediate_size=512)
    matrix = open_checkpoint(folder).tensor("model.layers.0.mlp.up_proj.weight")
    assert held_after(lambda: stack([matrix], None)[0].pack(RUNTIME, lambda _: None)) < 256 * 512 / 8


@pytest.mark.parametrize("checksums", [False, True])
def test_any_rows_can_be_read_in_any_order(tmp_path, checksums):
    values = np.arange(60, dtype="<i4").reshape(10, 2, 3)
    (path := tmp_path / "file").write_bytes(b"odd" + values.tobytes())
    array = StoredArray(ModelFile(path), 3, values.shape, "<i4")
    if checksums:
        array.record_checksums()
    for rows in (slice(None), slice(8, 1, -3), slice(4, 4), np.array([7, 0, 1, 7, -1, 2])):
        assert np.array_equal(array[rows], values[rows])
    with pytest.raises(IndexError):
        array[np.array([10])]
