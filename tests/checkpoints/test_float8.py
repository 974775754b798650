"""FP8 checkpoints, written by torch and held to its values and to transformers' dequantisation."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

from longstride.checkpoints import open_checkpoint
from longstride.errors import ModelError
from tests.support import families
from tests.support.engine import all_logits, load
from tests.support.models import random_model

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [8, 8]}
TOKENS = list(range(40))
WHOLE = 1 << 20


def compressed(strategy, layout="float-quantized", **weights):
    weights |= {"num_bits": 8, "type": "float", "strategy": strategy}
    group = {"weights": weights, "input_activations": {"num_bits": 8, "type": "float", "dynamic": True}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"group_0": group}}


# The config, a block, the scale's name and type, and what is stored for activations.
LAYOUTS = {
    "fp8 blocks": (FP8, (8, 8), "_scale_inv", torch.float32, None),
    "fp8 exponents": (FP8 | {"scale_fmt": "ue8m0"}, (8, 8), "_scale_inv", torch.float8_e8m0fnu, None),
    "fp8 tensor": ({"quant_method": "fp8"}, (WHOLE, WHOLE), "_scale", torch.float32, "input_scale"),
    "fbgemm": ({"quant_method": "fbgemm_fp8"}, (1, WHOLE), "_scale", torch.float32, "input_scale_ub"),
    "tensor": (compressed("tensor", "naive-quantized"), (WHOLE, WHOLE), "_scale", torch.half, "input_scale"),
    "channel": (compressed("channel"), (1, WHOLE), "_scale", torch.bfloat16, None),
    "group": (compressed("group", group_size=8), (1, 8), "_scale", torch.bfloat16, None),
    "block": (compressed("block", block_structure=[4, 8]), (4, 8), "_scale", torch.bfloat16, None),
}


def write(folder, tensors, quantization=None):
    folder.mkdir(exist_ok=True)
    path = folder / "config.json"
    config = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(config | {"quantization_config": quantization}))
    save_file(tensors, folder / "model.safetensors")
    return folder


def quantise(weights, block, scale_type):
    """Returns the codes and the scales. The blocks must divide the matrix, as they must for transformers."""
    *experts, rows, columns = weights.shape
    height, width = min(block[0], rows), min(block[1], columns)
    blocks = weights.reshape(*experts, rows // height, height, columns // width, width)
    scales = (blocks.abs().amax((-3, -1), keepdim=True) / 200).to(scale_type)
    return (blocks / scales.float()).reshape(weights.shape).to(E4M3), scales.squeeze((-3, -1))


def assert_runs_as_its_twin(folder, layout):
    config, block, suffix, scale_type, for_activations = LAYOUTS[layout]
    stored = load_file(folder / "model.safetensors")
    floats = dict(stored)
    for name in [name for name in floats if name.endswith(("_proj.weight", "_proj", "per_layer.weight"))]:
        codes, scales = quantise(floats[name], block, scale_type)
        floats[name] = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
        stored |= {name: codes, name + suffix: scales.squeeze() if scales.numel() == 1 else scales}
        if for_activations:
            stored[f"{name.rpartition('.')[0]}.{for_activations}"] = torch.ones(1)
    expected = all_logits(load(write(folder, floats), weights="q8"), TOKENS)
    checkpoint = open_checkpoint(write(folder, stored, config))
    assert sorted(checkpoint.tensor_names) == sorted(floats)
    for name, values in floats.items():
        assert np.array_equal(checkpoint.tensor(name).to_float32(), values.numpy()), name
    assert np.array_equal(all_logits(load(folder), TOKENS), expected)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_model_runs_as_its_dequantised_twin_does_in_q8(tmp_path, layout):
    assert_runs_as_its_twin(random_model(tmp_path, model_type="qwen2"), layout)


@pytest.mark.parametrize("layout", ["fp8 blocks", "fp8 tensor", "channel"])
@pytest.mark.parametrize("variant", ["gemma4, experts", "gemma4, as E2B", "qwen3.5, experts"])
def test_experts_and_tables(tmp_path, variant, layout):
    assert_runs_as_its_twin(families.save(families.make(variant), tmp_path), layout)


def read(folder, config, **parts):
    write(folder, {f"m.{part}": values for part, values in parts.items()}, config)
    return open_checkpoint(folder).tensor("m.weight")


@pytest.mark.parametrize("kind", [E4M3, E5M2])
def test_every_code_has_torchs_value(tmp_path, kind):
    codes = torch.arange(256, dtype=torch.uint8).view(kind).reshape(8, 32)
    ours = read(tmp_path, FP8, weight=codes, weight_scale=torch.ones(1)).to_float32()
    assert np.array_equal(ours, codes.float().numpy(), equal_nan=True)


def test_the_last_blocks_may_be_cut_short(tmp_path):
    """Here the scales' shape divides the weights', and would suggest blocks of 6 by 6."""
    torch.manual_seed(0)
    codes, scales = torch.randn(2, 12, 18).to(E4M3), torch.rand(2, 2, 3)
    expected = codes.float() * scales.repeat_interleave(8, 1).repeat_interleave(8, 2)[:, :12, :18]
    tensor, rows = read(tmp_path, FP8, weight=codes, weight_scale_inv=scales), np.array([23, 0, 12, 8])
    assert np.array_equal(tensor.to_float32(), expected.numpy())
    assert np.array_equal(tensor.rows(rows).to_float32(), expected.reshape(24, 18)[rows].numpy())


def test_fp8_may_stand_beside_packed_integers(tmp_path):
    integers = {"format": "pack-quantized", "weights": {"num_bits": 8, "strategy": "channel"}}
    floats = compressed("channel")["config_groups"]["group_0"] | {"format": "float-quantized"}
    config = compressed("channel", "mixed-precision") | {"config_groups": {"a": integers, "b": floats}}
    tensors = {
        "a.weight_packed": torch.full((2, 4), 131, dtype=torch.uint8).view(torch.int32),
        "a.weight_shape": torch.tensor([2, 4]),
        "b.weight": torch.full((2, 4), 3.0).to(E4M3),
    } | {f"{module}.weight_scale": torch.tensor([[1.0], [2.0]]) for module in "ab"}
    checkpoint = open_checkpoint(write(tmp_path, tensors, config))
    assert sorted(checkpoint.tensor_names) == ["a.weight", "b.weight"]
    for name in checkpoint.tensor_names:
        assert checkpoint.tensor(name).to_float32().tolist() == [[3] * 4, [6] * 4]


@pytest.mark.parametrize(
    ("config", "parts", "cause"),
    [
        (FP8, {}, "'m' .* must have one of 'weight_scale_inv' and 'weight_scale'"),
        (FP8, {"weight_scale_inv": torch.ones(4, 4)}, r"'m' .* \(16, 16\) and scales of shape \(4, 4\)"),
        (FP8, {"weight_scale": torch.ones(1), "weight_zero_point": torch.ones(1)}, "has zero points"),
        (FP8 | {"weight_block_size": [8]}, {}, "not two numbers"),
        (FP8 | {"expert_dtype": "fp4"}, {}, "fp4 experts"),
        (None, {"weight_scale": torch.ones(1)}, "has type F8_E4M3"),
    ],
)
def test_faults_are_named(tmp_path, config, parts, cause):
    with pytest.raises(ModelError, match=cause):
        read(tmp_path, config, weight=torch.ones(16, 16).to(E4M3), **parts)


def test_a_nan_or_a_scale_without_fp8_weights_is_refused(tmp_path):
    tensors, name = (
        load_file(random_model(tmp_path) / "model.safetensors"),
        "model.layers.0.mlp.up_proj.weight",
    )
    tensors[f"{name}_scale"] = torch.ones(1)
    with pytest.raises(ModelError, match="no place"):
        load(write(tmp_path, tensors, FP8))
    tensors[name][5, 5] = torch.nan
    with pytest.raises(ModelError, match=f"'{name}' holds NaN"):
        load(write(tmp_path, tensors | {name: tensors[name].to(E4M3)}, FP8))
