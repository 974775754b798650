"""GPTQ, AWQ and compressed-tensors: one matrix at a time."""

import json
from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from longstride._native import Format
from longstride.checkpoints import open_checkpoint
from longstride.checkpoints import tensor as tensor_module
from longstride.checkpoints.packing import stack
from longstride.errors import ModelError
from tests.checkpoints.matrices import RUNTIME, bits_per_weight, packed_weights
from tests.checkpoints.model_files import raw_safetensors
from tests.support.quantized import Scheme, pack, write_tensors

CT = "compressed-tensors"
EITHER = (False, True)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(tensor_module, "_BLOCK_WEIGHTS", 1)


def random_weights(shape=(128, 128)):
    return np.random.default_rng(0).normal(0, 0.02, shape).astype(np.float32)


def write(folder, parts, config):
    return write_tensors(folder, {f"m.{part}": x for part, x in parts.items()}, quantization_config=config)


def read(folder, shape=(128, 128)):
    return open_checkpoint(folder).tensor("m.weight", shape)


def assert_holds(tensor, weights):
    assert np.array_equal(tensor.to_float32(), weights)
    assert np.array_equal(packed_weights(tensor), weights)


@pytest.mark.parametrize(
    "scheme",
    [
        *(Scheme(*settings) for settings in product(("gptq", "gptq_v2"), (2, 3, 4, 8), [32], EITHER, EITHER)),
        *(Scheme(CT, *settings) for settings in product((3, 4, 6, 8), [64], EITHER, EITHER)),
        *(Scheme(method, 4, size) for method in ("gptq", "awq", CT) for size in (-1, 16, 48, 128)),
        *(Scheme(CT, bits, 64, even, scale_type="float32") for bits in (4, 8) for even in EITHER),
        Scheme("awq", symmetric=True),
        Scheme("gptq", 4, 48, shuffled=True),
    ],
    ids=str,
)
def test_the_checkpoints_own_scheme_reaches_the_kernels(tmp_path, scheme):
    rounded = scheme.round(random_weights((96, 160)))
    tensor = read(write(tmp_path, scheme.parts(rounded), scheme.config), (96, 160))
    assert_holds(tensor, rounded.weights)
    rows, columns = np.array([95, 3, 3, 40]), np.random.default_rng(1).permutation(160)
    assert_holds(tensor.rows(rows).columns(columns), rounded.weights[rows][:, columns])
    assert_holds(tensor.rows(slice(13, 70)), rounded.weights[13:70])


@pytest.mark.parametrize("scheme", [Scheme("awq"), Scheme("gptq", 8), Scheme(CT, 3)], ids=str)
def test_sizes_need_not_fill_words_or_panels(tmp_path, scheme):
    rounded = scheme.round(random_weights((40, 53)))
    assert_holds(read(write(tmp_path, scheme.parts(rounded), scheme.config), (40, 53)), rounded.weights)


@pytest.mark.parametrize(
    ("scheme", "requested", "bits"),
    [
        (Scheme("gptq", 4, 128, symmetric=True, shuffled=True), None, 4.125),
        (Scheme("gptq", 2, 32, symmetric=True), None, 4.5),
        (Scheme("awq", 4, 128), None, 4.25),
        (Scheme("awq", 4, 128), Format.q8, 4.25),
        (Scheme("awq", 4, 128), Format.bf16, 16),
        (Scheme(CT, 4, 128, scale_type="float32"), None, 4.5),
        (Scheme("gptq", 8, 128, shuffled=True), None, 8.25),
        (Scheme("gptq", 8, 128, shuffled=True), Format.q4, 4.5),
        (Scheme("gptq", 4, 8), None, 8.5),
    ],
    ids=str,
)
def test_memory(tmp_path, scheme, requested, bits):
    tensor = read(write(tmp_path, scheme.parts(scheme.round(random_weights())), scheme.config))
    assert bits_per_weight(tensor, requested) == bits
    assert np.abs(packed_weights(tensor, requested) - random_weights()).mean() < 0.01


@pytest.mark.parametrize(("factor", "bits"), [(1, 4.5), (2**-20, 5)])
def test_bfloat16_scales_take_halves_only_if_they_fit(tmp_path, factor, bits):
    scheme = Scheme(CT, symmetric=True, scale_type="float32")
    rounded = scheme.round(random_weights())
    upper = ((rounded.scales * factor).view("<u4") >> 16).astype("<u2")
    codes, shape = pack(rounded.codes, 4).tobytes(), np.array([128, 128], "<i8").tobytes()
    entries = {
        "m.weight_shape": ("I64", [2], 0, 16),
        "m.weight_scale": ("BF16", [128, 4], 16, 1040),
        "m.weight_packed": ("I32", [128, 16], 1040, 1040 + len(codes)),
    }
    write(tmp_path, {}, scheme.config)
    (tmp_path / "model.safetensors").write_bytes(raw_safetensors(shape + upper.tobytes() + codes, **entries))
    assert_holds(read(tmp_path), replace(rounded, scales=(upper.astype("<u4") << 16).view("<f4")).weights)
    assert bits_per_weight(read(tmp_path)) == bits


@pytest.mark.parametrize("symmetric", EITHER)
def test_a_matrix_that_needs_float32_scales_still_stacks_with_its_neighbours(tmp_path, symmetric):
    schemes = [Scheme(CT, symmetric=symmetric, scale_type=name) for name in ("float16", "float32", "float16")]
    rounded = [scheme.round(random_weights()) for scheme in schemes]
    tensors = [
        read(write(tmp_path / str(at), scheme.parts(rounded[at]), scheme.config))
        for at, scheme in enumerate(schemes)
    ]
    (weights,) = stack(tensors, None)
    matrix = weights.pack(RUNTIME, lambda _: None)
    assert np.array_equal([*map(matrix.unpack_row, range(384))], np.concatenate([r.weights for r in rounded]))


@pytest.mark.parametrize(("method", "label"), [("gptq", "gptq_v2"), ("gptq_v2", "gptq")])
@pytest.mark.parametrize(("bits", "symmetric"), [*product((2, 3, 4), EITHER), (8, True)])
def test_a_mislabelled_version_is_flagged(tmp_path, method, label, bits, symmetric):
    scheme = Scheme(method, bits, symmetric=symmetric, shuffled=True)
    parts = scheme.parts(scheme.round(random_weights()))
    with pytest.raises(ModelError, match=f"off by a step. Set 'checkpoint_format'.* to '{method}'"):
        read(write(tmp_path, parts, scheme.config | {"checkpoint_format": label}))


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("by_gptqmodel", EITHER)
def test_a_zero_of_0_survives_version_1(tmp_path, bits, by_gptqmodel):
    scheme, weights = Scheme("gptq", bits), random_weights()
    weights[::9, :32] = np.abs(weights[::9, :32])
    rounded = scheme.round(weights)
    assert rounded.zeros.min() == 0
    parts, config = scheme.parts(rounded), scheme.config
    if by_gptqmodel:
        parts["qzeros"] = pack(rounded.zeros.T, bits) - pack(np.ones_like(rounded.zeros.T), bits)
        config["meta"] = {"quantizer": ["gptqmodel:7.7.0"]}
    assert_holds(read(write(tmp_path, parts, config)), rounded.weights)


@pytest.mark.parametrize("method", ["gptq", "awq", CT])
def test_a_module_may_differ_from_the_rest(tmp_path, method):
    scheme = Scheme(method, 4 if method == "awq" else 8, 64)
    rounded, config = scheme.round(random_weights()), Scheme(method, symmetric=True).config
    if method == CT:
        config["config_groups"]["group_1"] = scheme.config["config_groups"]["group_0"]
    else:
        config["dynamic"] = {"+:m": {"bits": scheme.bits, "group_size": 64, "sym": False}}
    assert_holds(read(write(tmp_path, scheme.parts(rounded), config)), rounded.weights)


def test_excluding_modules_asks_for_no_group_index(tmp_path):
    scheme = Scheme("gptq", symmetric=True)
    rounded = scheme.round(random_weights())
    parts = {part: x for part, x in scheme.parts(rounded).items() if part != "g_idx"}
    assert_holds(
        read(write(tmp_path, parts, scheme.config | {"dynamic": {"-:.*attn.*": {}}})), rounded.weights
    )


@pytest.mark.parametrize(
    ("method", "file", "settings"),
    [
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 32, "sym": False, "damp_percent": 0.01}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "zero_point": True, "version": "GEMM"}),
    ],
)
def test_older_checkpoints_keep_their_settings_apart(tmp_path, method, file, settings):
    rounded = Scheme(method).round(random_weights())
    parts = Scheme(method).parts(rounded)
    parts.pop("g_idx", None)
    (write(tmp_path, parts, None) / file).write_text(json.dumps(settings))
    assert_holds(read(tmp_path), rounded.weights)


def test_older_compressed_tensors_stored_plain_zeros_and_an_empty_index(tmp_path):
    rounded = Scheme(CT).round(random_weights())
    older = {
        "weight_zero_point": (rounded.zeros - 8).astype(np.int8),
        "weight_g_idx": np.full(128, -1, "<i4"),
    }
    assert_holds(read(write(tmp_path, Scheme(CT).parts(rounded) | older, Scheme(CT).config)), rounded.weights)


def with_last(value):
    def change(x):
        x = x.copy()
        x.flat[-1] = value
        return x

    return change


DAMAGE = [
    *(("gptq", part, None, f"no tensor '{part}'") for part in ("qweight", "qzeros", "scales", "g_idx")),
    *(("awq", part, None, f"no tensor '{part}'") for part in ("qweight", "qzeros", "scales")),
    *(
        (CT, f"weight_{part}", None, "no tensor")
        for part in ("packed", "scale", "shape", "zero_point", "g_idx")
    ),
    ("gptq", "qweight", lambda x: x[:-1], r"'qweight' of shape \(15, 128\), where \(16, 128\)"),
    ("gptq", "qweight", lambda x: x.view(np.float32), "has type F32, not I32"),
    ("gptq", "qzeros", lambda x: x.T, "'qzeros' of shape"),
    ("gptq", "scales", lambda x: x[:0], "'scales' of shape"),
    ("gptq", "g_idx", with_last(4), "'g_idx' from 0 to 4, but 4 groups"),
    ("gptq", "g_idx", with_last(-1), "'g_idx' from -1"),
    ("gptq", "scales", with_last(np.nan), "holds NaN"),
    ("awq", "scales", with_last(np.inf), "holds NaN"),
    ("awq", "scales", lambda x: x[:2], "2 groups, but 128 inputs and a group size of 32"),
    ("awq", "qweight", lambda x: x.ravel(), "'qweight' of shape"),
    (CT, "weight_scale", lambda x: with_last(1e30)(x.astype(np.float32)), "absurdly large"),
    (CT, "weight_shape", with_last(2**40), "no one of the config's groups"),
    (CT, "weight_shape", lambda x: -x, "'weight_packed' of shape"),
    (CT, "weight_zero_point", lambda x: np.full((128, 4), 8, np.int8), "do not fit 4 bits"),
    (CT, "weight_g_idx", with_last(9), "'weight_g_idx' from 0 to 9"),
]


@pytest.mark.parametrize(("method", "part", "change", "message"), DAMAGE)
def test_damage_is_named(tmp_path, method, part, change, message):
    scheme = Scheme(method, shuffled=method != "awq")
    parts = scheme.parts(scheme.round(random_weights()))
    original = parts.pop(part)
    write(tmp_path, parts | ({part: change(original)} if change else {}), scheme.config)
    for requested in (None, Format.bf16):
        with pytest.raises(ModelError, match=message):
            packed_weights(read(tmp_path), requested)


def one_group(weights=None, **group):
    return {"config_groups": {"group_0": {"weights": {"num_bits": 4} | (weights or {})} | group}}


@pytest.mark.parametrize(
    ("method", "settings", "name"),
    [
        ("gptq", {"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ("gptq", {"checkpoint_format": "marlin"}, "GPTQ in the 'marlin' layout"),
        ("gptq", {"is_marlin_format": True}, "GPTQ in the 'marlin' layout"),
        ("gptq", {"format": "gptq_p"}, "GPTQ in the 'gptq_p' layout"),
        ("gptq", {"bits": 5}, "5-bit GPTQ"),
        ("gptq", {"group_size": 0}, "a group size of 0"),
        ("gptq", {"pack_dtype": "int16"}, "GPTQ packed into int16"),
        ("gptq", {"rotation": "hadamard"}, "gptq and rotated activations"),
        ("awq", {"version": "GEMV"}, "AWQ in the 'gemv' layout"),
        ("awq", {"backend": "llm-awq"}, "AWQ in the 'llm-awq' layout"),
        ("awq", {"bits": 8}, "8-bit AWQ"),
        (CT, {"format": "int-quantized"}, "'int-quantized' format"),
        (CT, {"format": "naive-quantized"}, "unpacked 4-bit int weights"),
        (
            CT,
            {"format": "mixed-precision"} | one_group(format="nvfp4-pack-quantized"),
            "'nvfp4-pack-quantized'",
        ),
        (CT, {"sparsity_config": {"format": "sparse-24-bitmask"}}, "'sparse-24-bitmask' format"),
        (CT, {"transform_config": {"config_groups": {}}}, "transforms"),
        (CT, one_group({"type": "float"}), "4-bit float weights"),
        (CT, one_group({"strategy": "block"}), "'block' strategy"),
        (CT, one_group(input_activations={"num_bits": 8}), "quantised activations"),
    ],
)
def test_another_scheme_is_refused_by_name_before_any_weights_are_read(tmp_path, method, settings, name):
    (write(tmp_path, {}, Scheme(method).config | settings) / "model.safetensors").write_bytes(b"never read")
    with pytest.raises(ModelError, match=f"quantised with .*{name}.*, which is not supported"):
        open_checkpoint(tmp_path)
