"""Checkpoints that GPTQModel and compressed-tensors wrote, against those tools' own reading of them.

Skipped unless the tools are installed: docs/quantised.md has the command.
"""

import importlib.util
from itertools import product

import numpy as np
import pytest
from safetensors.numpy import load_file

from longstride.checkpoints import open_checkpoint
from tests.checkpoints.matrices import packed_weights
from tests.support.engine import all_logits, load
from tests.support.models import random_model
from tests.support.quantized import Scheme, write_tensors

SIZES = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32, "num_hidden_layers": 1}
TOKENS = np.random.default_rng(0).integers(0, 256, (4, 128)).tolist()
EITHER = (False, True)


def needs(tool):
    return pytest.mark.skipif(importlib.util.find_spec(tool) is None, reason=f"{tool} is not installed")


@pytest.fixture(autouse=True)
def contained(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)  # GPTQModel leaves logs there
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setenv("GPTQMODEL_DISABLE_PACK_EXT", "1")  # which would compile C++
    monkeypatch.setenv("GPTQMODEL_CPU_WORKERS", "2")  # its default is too few for itself on two cores
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")


@pytest.fixture
def source(tmp_path):
    folder = random_model(tmp_path / "source", architectures=["LlamaForCausalLM"], **SIZES)
    return write_tensors(folder, load_file(folder / "model.safetensors"), dtype="float16")


def assert_matrices_equal(folder, expected):
    """The tools round scale * level to the scales' type. We hold the product exactly."""
    import torch

    assert expected
    checkpoint = open_checkpoint(folder)
    for name, weights in expected.items():
        tensor = checkpoint.tensor(f"{name}.weight", tuple(weights.shape))
        assert tensor.scheme is not None
        assert np.array_equal(packed_weights(tensor), tensor.to_float32())
        assert torch.equal(torch.from_numpy(packed_weights(tensor)).to(weights.dtype), weights), name


def assert_logits_close(folder, model):
    import torch

    with torch.no_grad():
        expected = model(torch.tensor(TOKENS[:1])).logits[0].float().numpy()
    got = all_logits(load(folder), TOKENS[0])
    assert np.linalg.norm(got - expected) < 0.05 * np.linalg.norm(expected)


@needs("gptqmodel")
@pytest.mark.parametrize(
    "scheme",
    [Scheme(*s) for s in product(("gptq", "gptq_v2"), (2, 3, 4, 8), (-1, 16, 64), EITHER, EITHER)],
    ids=str,
)
def test_gptqmodels_packer(tmp_path, scheme):
    import torch
    from gptqmodel import QuantizeConfig
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    weights = np.random.default_rng(0).normal(0, 0.02, (96, 128)).astype(np.float32)
    weights[::31] = np.abs(weights[::31])  # zero points of 0, which version 1 cannot store as they are
    rounded = scheme.round(weights)
    linear = torch.nn.Linear(128, 96, bias=False)
    linear.weight.data = torch.from_numpy(rounded.weights)
    module = TorchLinear(scheme.bits, scheme.group_size, scheme.symmetric, scheme.shuffled, 128, 96)
    scales, zeros = (torch.from_numpy(x).float() for x in (rounded.scales, rounded.zeros))
    module.pack_original(linear, scales, zeros, torch.from_numpy(rounded.group_of).int())
    if scheme.method == "gptq":
        convert_gptq_v2_to_v1_format_module(module, QuantizeConfig(bits=scheme.bits))
    parts = {f"m.{part}": getattr(module, part).numpy() for part in ("qweight", "qzeros", "scales", "g_idx")}
    config = scheme.config | {"meta": {"quantizer": ["gptqmodel"]}}
    folder = write_tensors(tmp_path, parts, quantization_config=config)
    assert_matrices_equal(folder, {"m": torch.from_numpy(rounded.weights)})


@needs("gptqmodel")
@pytest.mark.parametrize(
    "settings",
    [
        {"bits": 4, "group_size": 128},
        {"bits": 4, "group_size": 32, "sym": False, "desc_act": True},
        {"bits": 3, "group_size": 64, "sym": False, "format": "gptq_v2"},
        {
            "bits": 2,
            "group_size": 32,
            "sym": False,
            "dynamic": {r"+:.*down_proj": {"bits": 8}, r"-:.*o_proj": {}},
        },
        {"bits": 4, "group_size": 64, "sym": False, "method": "awq", "format": "gemm"},
    ],
    ids=str,
)
def test_gptqmodels_quantiser(tmp_path, source, settings):
    import torch
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig
    from gptqmodel.quantization.awq.utils.packing_utils import dequantize_gemm

    awq = settings.get("method") == "awq"
    config = QuantizeConfig(**settings, device="cpu", offload_to_disk=False, pack_impl="original")
    model = GPTQModel.load(str(source), config)
    model.quantize([{"input_ids": row, "attention_mask": [1] * len(row)} for row in TOKENS])
    model.save(str(folder := tmp_path / "quantised"))

    backend = BACKEND.AWQ_TORCH if awq else BACKEND.GPTQ_TORCH
    model = GPTQModel.load(str(folder), device="cpu", backend=backend, dtype=torch.float16).model
    modules = {name: m for name, m in model.named_modules() if hasattr(m, "qweight")}
    if awq:
        weights = {
            n: dequantize_gemm(m.qweight, m.qzeros, m.scales, 4, m.group_size) for n, m in modules.items()
        }
    else:
        weights = {name: module.dequantize_weight() for name, module in modules.items()}
    assert_matrices_equal(folder, {name: matrix.T for name, matrix in weights.items()})
    assert_logits_close(folder, model)


@needs("compressed_tensors")
@pytest.mark.parametrize(
    ("bits", "strategy", "symmetric", "dtype"),
    [
        *product((4, 8), ("group", "channel", "tensor"), EITHER, ["bfloat16"]),
        *((bits, "group", False, "float16") for bits in (2, 3, 5, 6)),
        (4, "group", False, "float32"),
    ],
)
def test_compressed_tensors(source, bits, strategy, symmetric, dtype):
    import torch
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams
    from safetensors.torch import save_file
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(source, dtype=getattr(torch, dtype))
    weights = {"num_bits": bits, "strategy": strategy, "symmetric": symmetric}
    weights |= {"group_size": 64} if strategy == "group" else {}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    modules = {name: module for name, module in model.named_modules() if hasattr(module, "weight_scale")}
    for module in modules.values():
        grouped = module.weight.data.reshape(*module.weight_scale.shape, -1)
        scale, zero = calculate_qparams(
            grouped.amin(-1), grouped.amax(-1), module.quantization_scheme.weights
        )
        module.weight_scale.data.copy_(scale)
        if hasattr(module, "weight_zero_point"):
            module.weight_zero_point.data.copy_(zero)
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format="pack-quantized")
    compressor.compress_model(model)
    (source / "model.safetensors").unlink()
    save_file({name: x.contiguous() for name, x in model.state_dict().items()}, source / "model.safetensors")
    compressor.update_config(source)

    compressor.decompress_model(model)
    assert_matrices_equal(source, {name: module.weight.data for name, module in modules.items()})
    assert_logits_close(source, model)
