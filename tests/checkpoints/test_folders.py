import gc

import numpy as np
import pytest

from longstride.checkpoints import open_checkpoint
from longstride.errors import ModelError
from tests.checkpoints.model_files import (
    FIRST,
    INDEX,
    MATRIX,
    NORM,
    SECOND,
    as_autogptq_names_it,
    as_json,
    layouts,
    raw_safetensors,
    sharded,
    single_file,
    without,
)

WEIGHTS = "model.safetensors"


@pytest.fixture
def folder_of(tmp_path):
    def write(files):
        for name, content in files.items():
            (tmp_path / name).write_bytes(content)
        return tmp_path

    return write


def with_weights(content):
    return single_file() | {WEIGHTS: content}


def with_index(**weight_map):
    return sharded() | {INDEX: as_json(weight_map=weight_map)}


@pytest.mark.parametrize("files", layouts())
def test_reads_settings_and_tensors(folder_of, files):
    folder, checked = folder_of(files), []
    checkpoint = open_checkpoint(folder, check_config=checked.append)
    assert (checkpoint.name, checkpoint.folder) == (str(folder), folder)
    assert [config.text("model_type") for config in (*checked, checkpoint.config)] == ["llama", "llama"]
    assert checkpoint.generation_config.integers("eos_token_id") == [2]
    assert sorted(checkpoint.tensor_names) == ["matrix", "norm"]
    assert "norm" in checkpoint and "bias" not in checkpoint
    matrix, norm = checkpoint.tensor("matrix", (2, 3)), checkpoint.tensor("norm", (2,))
    assert (matrix.dtype, norm.dtype) == ("f32", "f16")
    assert (matrix.data.read().tobytes(), norm.data.read().tobytes()) == (MATRIX.tobytes(), NORM.tobytes())
    assert (matrix.to_float32().tolist(), norm.to_float32().tolist()) == (MATRIX.tolist(), [0.5, -2])


def test_home_folder_without_generation_config(folder_of, monkeypatch):
    folder = folder_of(without(single_file(), "generation_config.json"))
    monkeypatch.setenv("HOME", str(folder.parent))
    checkpoint = open_checkpoint(f"~/{folder.name}")
    assert (checkpoint.name, checkpoint.folder) == (f"~/{folder.name}", folder)
    assert list(checkpoint.generation_config) == []


def test_unaligned_bfloat16_is_exact(folder_of):
    bits = np.array([0x3F80, 0xC049, 0x0001, 0x7F80], "<u2")
    content = raw_safetensors(bits.tobytes(), w=("BF16", [2, 2], 0, 8), empty=("F32", [0], 8, 8))
    checkpoint = open_checkpoint(folder_of(with_weights(content)))
    tensor = checkpoint.tensor("w", (2, 2))
    assert tensor.to_float32().tolist() == [[1, -3.140625], [2.0**-133, np.inf]]
    empty = checkpoint.tensor("empty", (0,))
    empty.release()
    assert empty.to_float32().shape == (0,)


def test_tensor_outlives_its_checkpoint(folder_of):
    checkpoint = open_checkpoint(folder_of(single_file()))
    data = checkpoint.tensor("matrix", (2, 3)).data
    checkpoint.close()
    gc.collect()
    assert data.read().tobytes() == MATRIX.tobytes()


def test_wrong_tensor_is_an_error_only_when_asked_for(folder_of):
    content = raw_safetensors(bytes(16), ids=("F64", [1], 0, 8), w=("F32", [2], 8, 16))
    checkpoint = open_checkpoint(folder_of(with_weights(content)))
    assert checkpoint.tensor("w", (2,)).to_float32().tolist() == [0, 0]
    with pytest.raises(ModelError, match=r"'ids'.*F64"):
        checkpoint.tensor("ids", (1,))
    with pytest.raises(ModelError, match=r"'w'.*\(2,\).*\(1, 2\)"):
        checkpoint.tensor("w", (1, 2))
    with pytest.raises(ModelError, match=r"no tensor 'bias'.*\(4,\)"):
        checkpoint.tensor("bias", (4,))


DAMAGED = r"model\.safetensors is truncated or damaged"
NO_WEIGHTS = without(single_file(), WEIGHTS)
HQQ = {"quant_method": "hqq"}
BAD_FOLDERS = {
    "empty file": (with_weights(b""), DAMAGED),
    "cut in header": (with_weights(single_file()[WEIGHTS][:20]), DAMAGED),
    "cut in data": (with_weights(single_file()[WEIGHTS][:-1]), DAMAGED),
    "huge header": (with_weights(b"\xff" * 64), DAMAGED),
    "huge shape": (with_weights(raw_safetensors(bytes(4), w=("F32", [2**40, 2**40], 0, 4))), DAMAGED),
    "overlap": (with_weights(raw_safetensors(bytes(6), a=("F32", [1], 0, 4), b=("F32", [1], 2, 6))), DAMAGED),
    "pointer": (with_weights(b"version https://git-lfs.github.com/spec/v1\n"), "safetensors is a git-lfs"),
    "missing shard": (without(sharded(), SECOND), f"{SECOND} is missing"),
    "parent path": (with_index(norm=f"../{SECOND}"), f"{INDEX} names .* outside"),
    "absolute path": (with_index(norm=f"/{SECOND}"), f"{INDEX} names .* outside"),
    "pickle shard": (with_index(norm="model.bin"), f"{INDEX} names .* not a safetensors"),
    "null in shard": (with_index(norm="a\0.safetensors"), f"{INDEX} names .* not a safetensors"),
    "wrong shard": (with_index(norm=FIRST), f"{FIRST} lacks tensor 'norm'"),
    "empty index": (with_index(), f"{INDEX} lists no tensors"),
    "broken index": (sharded() | {INDEX: b"{"}, f"{INDEX} is not valid JSON"),
    "broken config": (single_file() | {"config.json": b"{"}, "config.json is not valid JSON"),
    "no config": (without(single_file(), "config.json"), "has no config.json"),
    "no weights": (NO_WEIGHTS, "has neither model.safetensors"),
    "adapter": (NO_WEIGHTS | {"adapter_model.safetensors": b""}, "has neither"),
    "two GPTQ files": (as_autogptq_names_it() | {"other.safetensors": b""}, "has neither"),
    "lone GPTQ shard": (NO_WEIGHTS | {"quantize_config.json": b"{}", FIRST: b""}, "has neither"),
    "pickle": (NO_WEIGHTS | {"pytorch_model.bin": b""}, "only pickle weights"),
    "quantised": (single_file() | {"config.json": as_json(quantization_config=HQQ)}, "quantised with hqq"),
}


@pytest.mark.parametrize("case", BAD_FOLDERS)
def test_bad_folder(folder_of, case):
    files, message = BAD_FOLDERS[case]
    with pytest.raises(ModelError, match=message):
        open_checkpoint(folder_of(files))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("", "name is empty"),
        ("./typo", r"no folder \./typo"),
        ("a/b/c", "no folder a/b/c"),
        ("~no-such-user/model", "no folder ~no-such-user"),
        ("config.json", "is a file. Give the folder"),
        pytest.param("x" * 5000, "name too long|no folder", id="long"),
    ],
)
def test_bad_path(folder_of, monkeypatch, model, message):
    monkeypatch.chdir(folder_of({"config.json": b"{}"}))
    with pytest.raises(ModelError, match=message):
        open_checkpoint(model)
