"""The header parser: against the gguf package's writer, and on damaged bytes."""

import struct
import tracemalloc

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from longstride.checkpoints import open_checkpoint
from longstride.checkpoints.gguf_model.header import peek_metadata, read_header
from longstride.errors import ModelError
from tests.checkpoints.gguf_files import write_gguf

Type, Quant = gguf.GGUFValueType, gguf.GGMLQuantizationType
QUICK = settings(derandomize=True, database=None, deadline=None, max_examples=40)
SCALARS = {
    **{Type[f"UINT{n}"]: st.integers(0, 2**n - 1) for n in (8, 16, 32, 64)},
    **{Type[f"INT{n}"]: st.integers(-(2 ** (n - 1)), 2 ** (n - 1) - 1) for n in (8, 16, 32, 64)},
    Type.FLOAT32: st.floats(width=32, allow_nan=False),
    Type.FLOAT64: st.floats(allow_nan=False),
    Type.BOOL: st.booleans(),
    Type.STRING: st.text(max_size=8),
}
VALUES = st.one_of(
    st.tuples(st.just(kind), values | st.lists(values, min_size=1, max_size=4))
    for kind, values in SCALARS.items()
)
TENSORS = st.tuples(
    st.sampled_from(list(gguf.GGML_QUANT_SIZES)), st.lists(st.integers(1, 3), min_size=1, max_size=4)
)


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    metadata = {"text": "é", "words": ["a", "", "漢"], "numbers": [1, 2], "share": 0.6}
    tensors = {"matrix": np.ones((2, 32), np.float32), "norm": np.ones(8, np.float32)}
    return write_gguf(
        tmp_path_factory.mktemp("header") / "a.gguf", metadata, tensors, Quant.Q4_0
    ).read_bytes()


@QUICK
@given(st.lists(VALUES, max_size=5), st.lists(TENSORS, max_size=4), st.sampled_from([1, 8, 32, 256]))
def test_reads_what_the_package_wrote(tmp_path_factory, values, tensors, alignment):
    path = tmp_path_factory.getbasetemp() / "written.gguf"
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_custom_alignment(alignment)
    for key, (kind, value) in enumerate(values):
        writer.add_key_value(f"é{key}", value, *((Type.ARRAY, kind) if isinstance(value, list) else (kind,)))
    expected = {}
    for number, (kind, (*outer, blocks)) in enumerate(tensors):
        weights, size = gguf.GGML_QUANT_SIZES[kind]
        data = np.random.default_rng(number).integers(0, 256, (*outer, blocks * size), np.uint8)
        writer.add_tensor(str(number), data, raw_dtype=kind)
        expected[str(number)] = (kind, (*outer, blocks * weights), data.tobytes())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    data = path.read_bytes()
    header = read_header(data, "file")
    for key, (kind, value) in enumerate(values):
        found = header.metadata[f"é{key}"]
        assert (np.float32(found).tolist() if kind == Type.FLOAT32 else found) == value
    assert expected == {
        name: (t.ggml_type, t.shape, data[t.start : t.start + t.size]) for name, t in header.tensors.items()
    }


def test_a_float_is_what_its_author_wrote(sample):
    assert read_header(sample, "file").metadata["share"] == 0.6


def test_every_truncation_is_refused(sample):
    for size in range(len(sample)):
        with pytest.raises(ModelError, match="file is truncated"):
            read_header(sample[:size], "file")


def test_the_first_bytes_name_the_architecture(sample):
    assert [peek_metadata(sample[:size]) for size in (0, 68, 69)] == [
        {},
        {},
        {"general.architecture": "llama"},
    ]


EXTREMES = [(2**bits - less).to_bytes(9, "little")[:8] for bits in (0, 16, 31, 32, 63, 64) for less in (0, 1)]


@settings(QUICK, max_examples=400)
@given(
    st.lists(st.tuples(st.integers(0, 330), st.binary(max_size=4) | st.sampled_from(EXTREMES)), max_size=3)
)
def test_damage_is_refused_or_leaves_tensors_inside_the_file(sample, edits):
    data = bytearray(sample)
    for at, new in edits:
        data[at : at + len(new)] = new
    try:
        tensors = read_header(bytes(data), "file").tensors.values()
    except ModelError as error:
        assert len(str(error)) < 400
        return
    edges = [edge for t in sorted(tensors, key=lambda t: t.start) for edge in (t.start, t.start + t.size)]
    assert edges == sorted(edges) and all(24 <= edge <= len(data) for edge in edges)


def opening(tensors=0, keys=0, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys)


def one_value(layout, *fields, key=b"k"):
    return opening(keys=1) + struct.pack(f"<Q{len(key)}s{layout}", len(key), key, *fields)


def entry(name, *sizes, kind=Quant.F32, offset=0):
    return struct.pack(f"<Q1sI{len(sizes)}QIQ", 1, name, len(sizes), *sizes, kind, offset)


BAD_HEADERS = {
    "another format": (b"PK\3\4", "is not a GGUF file"),
    "pointer": (b"version https://git-lfs.github.com/spec/v1\n", "git-lfs pointer"),
    "old version": (opening(version=1), "GGUF version 1"),
    "big-endian": (opening(version=3 << 24), "big-endian"),
    "many tensors": (opening(tensors=2**60), "claims .* tensors"),
    "many keys": (opening(keys=2**24), "claims .* keys"),
    "repeated key": (opening(keys=2), "appears twice"),
    "long string": (one_value("IQ", Type.STRING, 2**29), "runs past 128 MiB"),
    "long string in an array": (one_value("IIQQ", Type.ARRAY, Type.STRING, 1, 2**29), "runs past 128 MiB"),
    "many strings": (one_value("IIQ", Type.ARRAY, Type.STRING, 2**23), "array claims"),
    "many numbers": (one_value("IIQ", Type.ARRAY, Type.UINT8, 2**26), "array claims"),
    "nested array": (one_value("IIQ", Type.ARRAY, Type.ARRAY, 1), "impossible type 9"),
    "no alignment": (one_value("II", Type.UINT32, 0, key=b"general.alignment"), "power of two"),
    "many dimensions": (opening(1) + entry(b"w", *[1] * 5), "5 dimensions"),
    "huge tensor": (opening(1) + entry(b"w", 2**32, 2**32), "tensors need 73,786"),
    "far tensor": (opening(1) + entry(b"w", 1, offset=2**63), "tensors need"),
    "part of a block": (opening(1) + entry(b"w", 33, kind=Quant.Q4_0), r"cannot have shape \(33,\)"),
    "unknown type": (opening(1) + entry(b"w", 32, kind=999), "'w' .* type 999, which is not supported"),
    "overlap": (opening(2) + entry(b"a", 16) + entry(b"b", 8, offset=32), "'b' overlaps"),
    "repeated tensor": (opening(2) + entry(b"a", 8) + entry(b"a", 8, offset=32), "'a' appears twice"),
}


@pytest.mark.parametrize("case", BAD_HEADERS)
def test_a_bad_header_on_a_large_file_takes_little_memory(tmp_path, case):
    start, message = BAD_HEADERS[case]
    with (tmp_path / "model.gguf").open("wb") as file:
        file.write(start)
        file.truncate(1 << 30)  # sparse
    tracemalloc.start()
    try:
        with pytest.raises(ModelError, match=message):
            open_checkpoint(tmp_path / "model.gguf")
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()
        (tmp_path / "model.gguf").unlink()
