"""Whole models in GGUF's quantised types: their memory, their logits and what is said at load."""

import math
import random
import re
from functools import cache
from itertools import cycle

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from longstride.checkpoints import open_checkpoint
from longstride.loading.load import load_model
from longstride.loading.options import EngineOptions
from longstride.machine import format_size
from tests.checkpoints.gguf_families import write_source
from tests.checkpoints.gguf_files import contents, write_gguf
from tests.checkpoints.test_ggml import KEPT, THROUGH_Q8
from tests.checkpoints.test_gguf_families import convert
from tests.support.engine import all_logits, load
from tests.support.models import random_model

TOKENS = random.Random(0).choices(range(256), k=40)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A model's metadata and tensors. Its rows hold whole superblocks, and its matrices whole panels."""
    sizes = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "vocab_size": 320}
    return contents(random_model(tmp_path_factory.mktemp("source"), **sizes))


@cache
def small_blocks(kind):
    """The gguf package cannot write most types, so these are random blocks whose weights are small."""
    drawn = np.random.default_rng(0).integers(0, 256, (8192, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
    if kind is Type.NVFP4:  # its four scales are never all small by chance
        drawn[:, :4] %= 10
    with np.errstate(all="ignore"):
        largest = np.abs(gguf.dequantize(drawn, kind)).max(axis=1)
    return drawn[(largest > 0.02) & (largest < 0.12)]


def random_blocks(kind, shape, rng):
    count = math.prod(shape) // gguf.GGML_QUANT_SIZES[kind][0]
    return rng.choice(small_blocks(kind), count).reshape(*shape[:-1], -1), kind


def write_pair(source, folder, names, *, tied=False):
    """Writes a file whose matrices take these types in turn, and one of the floats that they decode to."""
    (metadata, tensors), kinds, rng = source, cycle(names), np.random.default_rng(0)
    tensors = {name: values for name, values in tensors.items() if not (tied and name == "output.weight")}
    blocks = {n: random_blocks(Type[next(kinds)], t.shape, rng) for n, t in tensors.items() if t.ndim > 1}
    floats = {name: gguf.dequantize(*stored) for name, stored in blocks.items()}
    return (
        write_gguf(folder / "blocks.gguf", metadata, tensors | blocks),
        write_gguf(folder / "floats.gguf", metadata, tensors | floats),
    )


def load_aloud(path, **options):
    return load_model(path, EngineOptions(threads=1, **options))


def assert_holds(model, floats):
    """Every quantised matrix in the kernels equals the floats, exactly."""
    reference = open_checkpoint(floats)
    for weights, matrix in model.program._matrices.items():
        for tensor, start in zip(weights.tensors, weights.starts, strict=True):
            if tensor.block_type:
                rows = [matrix.unpack_row(start + row) for row in range(tensor.shape[0])]
                assert np.array_equal(rows, reference.tensor(tensor.name).to_float32()), tensor.name


def assert_close(model, floats):
    """Rounding the activations and the cache costs a typical row a few percent here, with q8 weights too.

    Some rows are further off, where the rounding tips a router's choice or a sharp attention head's.
    """
    expected = all_logits(load(floats, weights="bf16"), TOKENS)
    errors = np.linalg.norm(all_logits(model, TOKENS) - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert np.median(errors) < 0.06


@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize("names", [*([name] for name in KEPT), list(KEPT)], ids="+".join)
def test_a_model_keeps_its_size_and_gives_the_logits_of_its_floats(source, tmp_path, capsys, names, tied):
    path, floats = write_pair(source, tmp_path, names, tied=tied)
    model = load_aloud(path)
    assert model.program.weight_bytes <= 1.04 * path.stat().st_size
    assert capsys.readouterr().err == ""
    assert_holds(model, floats)
    assert_close(model, floats)


@pytest.mark.parametrize(
    ("variant", "architecture", "sizes"),
    [
        ("gemma4, experts", "gemma4", {"hidden_size": 256, "moe_intermediate_size": 256}),
        ("qwen3.5, experts", "qwen35moe", {"moe_intermediate_size": 256}),
    ],
)
def test_experts_and_delta_nets_keep_their_grids(tmp_path, capsys, variant, architecture, sizes):
    path = convert(write_source(variant, tmp_path, **sizes), architecture)
    metadata = {
        key: field.contents() for key, field in gguf.GGUFReader(path).fields.items() if "GGUF." not in key
    }
    tensors, blocks = {t.name: t.data for t in gguf.GGUFReader(path).tensors}, {}
    wide, narrow = cycle(["Q2_K", "Q3_K", "IQ4_XS", "Q5_K", "Q6_K"]), cycle(["Q5_0", "IQ4_NL", "Q5_1"])
    for name, values in tensors.items():
        # Routers and a delta net's gates are held at 16 bits.
        if values.ndim > 1 and values.shape[-1] % 32 == 0 and not re.search("gate_inp|alpha|beta", name):
            kind = "MXFP4" if re.search("_(gate|up)_exps", name) and values.shape[-1] < 256 else None
            kind = kind or next(narrow if values.shape[-1] % 256 else wide)
            blocks[name] = random_blocks(Type[kind], values.shape, np.random.default_rng(len(blocks)))
    decoded = {name: gguf.dequantize(*stored) for name, stored in blocks.items()}
    floats = write_gguf(tmp_path / "floats.gguf", metadata, tensors | decoded)
    capsys.readouterr()
    model = load_aloud(write_gguf(tmp_path / "blocks.gguf", metadata, tensors | blocks))
    assert capsys.readouterr().err == ""
    assert any(".experts." in w.tensors[0].name and w.scheme for w in model.program._matrices)
    assert_holds(model, floats)
    assert_close(model, floats)


@pytest.mark.parametrize("name", [*THROUGH_Q8, "NVFP4"])
def test_another_type_says_what_it_will_take(source, tmp_path, capsys, name):
    path, floats = write_pair(source, tmp_path, ["Q4_K", name])
    model = load_aloud(path)
    (line,) = capsys.readouterr().err.splitlines()
    assert f"will take {format_size(model.program.weight_bytes)} " in line and f"type {name} cannot" in line
    assert_close(model, floats)


def test_a_draft_of_another_type_is_counted(source, tmp_path, capsys):
    draft, floats = write_pair(source, tmp_path, ["IQ2_XS"])
    model = load_aloud(floats, draft=draft)
    total = model.program.weight_bytes + model.draft.program.weight_bytes
    assert f"will take {format_size(total)} " in capsys.readouterr().err


@pytest.mark.parametrize("weights", ["q4", "q8", "bf16"])
def test_a_format_that_was_asked_for_needs_no_notice(source, tmp_path, capsys, weights):
    path, _ = write_pair(source, tmp_path, list(KEPT))
    model = load_aloud(path, weights=weights)
    assert capsys.readouterr().err == ""
    assert weights == "bf16" or model.program.weight_bytes <= 1.04 * path.stat().st_size
