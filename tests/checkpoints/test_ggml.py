"""GGUF's tensor types, against the gguf package's own decoding."""

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from longstride import _native
from longstride._native import Format
from longstride.checkpoints import Checkpoint
from longstride.checkpoints import tensor as tensor_module
from longstride.checkpoints.ggml import ggml_tensor
from longstride.checkpoints.packing import stack
from longstride.errors import ModelError
from longstride.graph import Span, Weights
from tests.checkpoints.matrices import RUNTIME, bits_per_weight, packed_weights

# The bits that a weight takes in memory.
KEPT = {"Q4_0": 4.5, "Q4_1": 5, "Q5_0": 5.5, "Q5_1": 6, "Q8_0": 8.5, "IQ4_NL": 4.5, "MXFP4": 4.25}
KEPT |= {"Q2_K": 2.625, "Q3_K": 3.5625, "Q4_K": 4.5, "Q5_K": 5.5, "Q6_K": 6.5625, "IQ4_XS": 4.3125}
THROUGH_Q8 = ["TQ1_0", "TQ2_0", "IQ1_S", "IQ2_XS", "IQ3_S"]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(tensor_module, "_BLOCK_WEIGHTS", 1)


def random_tensor(name, rows=70, blocks=3):
    """Random blocks, less those that decode to absurd weights, at an odd address. Also their values."""
    kind = Type[name]
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    drawn = np.random.default_rng(kind).integers(0, 256, (12 * rows * blocks, size), np.uint8)
    with np.errstate(all="ignore"):
        sound = np.abs(gguf.dequantize(drawn, kind)).max(axis=1) < 100
    data = drawn[sound][: rows * blocks].reshape(rows, -1)
    unaligned = np.frombuffer(b"\0" + data.tobytes(), np.uint8)[1:]
    return ggml_tensor("w", kind, (rows, blocks * weights), unaligned), gguf.dequantize(data, kind)


@pytest.mark.parametrize("name", KEPT)
@pytest.mark.parametrize("blocks", [1, 3, 6])  # rows that end anywhere in a word, and in a span
def test_a_scheme_reaches_the_kernels_unrounded(name, blocks):
    tensor, values = random_tensor(name, blocks=blocks)
    assert np.array_equal(tensor.to_float32(), values)
    assert np.array_equal(packed_weights(tensor), values)


@pytest.mark.parametrize(("name", "bits"), KEPT.items())
def test_a_scheme_takes_about_its_size_in_the_file(name, bits):
    tensor, values = random_tensor(name, rows=64, blocks=4)
    assert bits_per_weight(tensor) == bits <= 1.04 * 8 * tensor.data.size / values.size


def test_every_exponent_of_mxfp4_is_exact_or_refused():
    blocks = np.random.default_rng(0).integers(0, 256, (256, 17), np.uint8)
    blocks[:, 0] = np.arange(256)
    tensor = ggml_tensor("w", Type.MXFP4, (256, 32), blocks.ravel())
    assert np.array_equal(packed_weights(tensor.rows(slice(144))), gguf.dequantize(blocks[:144], Type.MXFP4))
    for exponent in (144, 255):  # scales of 2^16 and more
        with pytest.raises(ModelError, match="absurdly large"):
            packed_weights(tensor.rows(slice(exponent, exponent + 1)))


def products(tensor, x, isa, threads, chunk):
    runtime, (weights,) = _native.Runtime(isa, threads), stack([tensor], None)
    program = _native.Program(runtime, _native.KvStore([(1, 2)], 3), len(x), 1, 0)
    inputs, out = (_native.View(program.add_buffer(n, False), 0, n) for n in tensor.shape[::-1])
    program.linear(inputs, weights.pack(runtime, lambda _: None), np.zeros(0, np.float32), out)
    parts = []
    for rows in np.split(x, range(chunk, len(x), chunk)):
        program.output(inputs).array()[: len(rows)] = rows
        assert program.run([Span([0] * len(rows), len(rows), (), range(3), 0)])
        parts.append(program.output(out).array()[: len(rows)].copy())
    return np.concatenate(parts)


@pytest.mark.parametrize("name", KEPT)
def test_products_are_right_and_the_same_however_they_are_computed(name):
    tensor, values = random_tensor(name, rows=96, blocks=9)
    x = np.random.default_rng(0).normal(size=(70, values.shape[1])).astype(np.float32)
    expected, exact = products(tensor, x, "portable", 1, 1), x @ values.T
    assert np.linalg.norm(expected - exact) < 0.012 * np.linalg.norm(exact)
    for isa in _native.instruction_sets():
        for threads, chunk in [(1, 1), (2, 3), (2, 7), (3, 70)]:
            assert products(tensor, x, isa, threads, chunk).tobytes() == expected.tobytes()


@pytest.mark.parametrize("name", THROUGH_Q8)
def test_other_types_go_through_q8(name):
    tensor, values = random_tensor(name)
    assert np.array_equal(tensor.to_float32(), values)
    largest = np.abs(values).max(axis=1, keepdims=True)
    assert (np.abs(packed_weights(tensor) - values) <= largest / 240 + 1e-5).all()
    assert bits_per_weight(tensor.rows(slice(64))) == 8.5


@pytest.mark.parametrize("name", ["F32", "F16", "BF16", "Q4_0", "Q4_K", "Q5_1", "Q6_K", "Q3_K", "MXFP4"])
def test_rows_and_columns_are_chosen_as_in_numpy(name):
    tensor, values = random_tensor(name, blocks=3 if name in KEPT else 40)
    random = np.random.default_rng(0)
    first, second = (random.permutation(values.shape[1]) for _ in range(2))
    shuffled = random.permutation(70)
    experts = ggml_tensor("w", Type[name], (2, 35, values.shape[1]), tensor.data)
    for chosen, expected in [
        (experts.rows(slice(35, 70)), values[35:]),
        (tensor.rows(shuffled).rows(slice(3, 50)), values[shuffled][3:50]),
        (tensor.rows(slice(None, None, -2)).rows(np.array([4, 0, 4, -1])), values[::-2][[4, 0, 4, -1]]),
        (tensor.columns(first).rows(shuffled).columns(second), values[shuffled][:, first][:, second]),
    ]:
        assert np.array_equal(chosen.to_float32(), expected)
        same = ggml_tensor(
            "w", Type.F32, expected.shape, np.ascontiguousarray(expected).reshape(-1).view("u1")
        )
        assert np.array_equal(packed_weights(chosen), expected if name in KEPT else packed_weights(same))
    assert tensor.rows(slice(5, 5)).to_float32().shape == (0, values.shape[1])
    assert tensor.same_bytes(tensor.rows(np.arange(70)))
    assert not tensor.same_bytes(tensor.rows(np.arange(70).clip(max=68)))


@pytest.mark.parametrize(
    ("name", "requested", "bits"),
    [
        ("Q4_1", "q4", 5),
        ("Q4_1", "q8", 5),
        ("Q4_1", "bf16", 16),
        ("Q5_1", "q8", 6),
        ("Q5_1", "q4", 4.5),
        ("Q2_K", "q4", 2.625),
        ("IQ4_XS", "q4", 4.3125),
    ],
)
def test_a_requested_format_rounds_only_a_scheme_that_does_not_fit(name, requested, bits):
    assert bits_per_weight(random_tensor(name, rows=32)[0], Format[requested]) == bits


@pytest.mark.parametrize(("requested", "up_format"), [(None, Format.q5), (Format.q4, Format.q4)])
def test_experts_whose_gate_and_up_differ_in_type_keep_their_sizes(requested, up_format):
    kinds = ("Q4_K", "Q5_K", "Q4_K"), ("Q4_K", "Q4_K", "Q4_K")
    tensors = [[random_tensor(kind, rows=256, blocks=1)[0] for kind in own] for own in kinds]
    mixed, plain = Weights(Checkpoint("m", None, None, None, {}), requested).stack_experts(tensors)
    assert [stack.format for stack in mixed] == [Format.q4, up_format, Format.q4]
    assert [stack.format for stack in plain] == [Format.q4] * 3  # a layer's experts are all laid out alike
    assert not any(stack.widened_types for stack in mixed)


def test_only_neighbours_of_one_layout_share_a_stack():
    (a, values), (b, _) = random_tensor("Q4_K"), random_tensor("Q6_K")
    backwards = a.columns(np.arange(768)[::-1])
    stacks = stack([a, a, b, b, a, backwards, backwards], None)
    assert [len(weights.tensors) for weights in stacks] == [2, 2, 1, 2]
    assert stacks[0].pack(RUNTIME, lambda _: None).unpack_row(stacks[0].starts[1] + 69) == values[69].tolist()


@pytest.mark.parametrize(
    ("name", "at"),
    [
        ("Q4_0", 0),
        ("Q4_1", 2),
        ("Q4_K", 0),
        ("Q4_K", 2),
        ("Q6_K", 208),
        ("Q2_K", 82),
        ("Q3_K", 108),
        ("IQ4_XS", 0),
    ],
)
@pytest.mark.parametrize("bad", [np.nan, -np.inf])
def test_a_scale_that_is_not_finite_is_refused(name, at, bad):
    tensor, _ = random_tensor(name)
    data = tensor.data.copy()
    data[-gguf.GGML_QUANT_SIZES[Type[name]][1] :][at : at + 2].view("<f2")[0] = bad
    with pytest.raises(ModelError, match="'w' holds NaN"):
        packed_weights(ggml_tensor("w", Type[name], tensor.shape, data))


@pytest.mark.parametrize(
    ("kind", "shape", "size", "message"),
    [
        (Type.I32, (4,), 16, "type I32"),
        (Type.Q8_K, (256,), 292, "type Q8_K"),
        (999, (4,), 16, "type number 999"),
        (Type.Q4_0, (2, 16), 18, "cannot have shape"),
        (Type.Q4_0, (2, 32), 18, "cannot have shape"),
    ],
)
def test_what_cannot_be_decoded_is_refused_by_name(kind, shape, size, message):
    with pytest.raises(ModelError, match=message):
        ggml_tensor("w", kind, shape, np.zeros(size, np.uint8))
