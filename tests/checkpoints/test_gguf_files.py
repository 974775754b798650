"""Finding a GGUF model: by path, in a folder, in parts, and by its quantisation's name."""

import pytest
from huggingface_hub import constants

from longstride.checkpoints import open_checkpoint
from longstride.checkpoints.gguf_model.naming import choose
from longstride.errors import ModelError
from tests.checkpoints.gguf_files import random_gguf
from tests.support.models import random_model

REPOSITORY = [
    *(
        f"M-Q4B-{quant}.gguf"
        for quant in ("Q4_0", "Q4_0_4_4", "Q4_K_M", "UD-Q4_K_M", "UD-Q2_K_XL", "IQ4_XS", "F16")
    ),
    *("m.q6_k.gguf", "m_q5_0.gguf", "m-Q3_K_S-imatrix.gguf", "a-Q8_0.gguf", "b-Q8_0.gguf", "tiny.gguf"),
    *("BF16/M-BF16-00002-of-00002.gguf", "BF16/M-BF16-00001-of-00002.gguf", "M-F32-00002-of-00002.gguf"),
    *("mmproj-F16.gguf", "mtp-M-Q4_0.gguf", "imatrix_unsloth.gguf", "README.md", "Q4_1.txt"),
    *(
        "eagle3-M-Q4_0.gguf",
        "dflash-M-Q4_0.gguf",
        "dspark-M-Q4_0.gguf",
        "._M-Q4B-Q4_0.gguf",
        "MTP/M-F16.gguf",
    ),
    *("m-q5_k_m.gguf", "m-q5_k_m-00001-of-00002.gguf", "m-q5_k_m-00002-of-00002.gguf"),
]


@pytest.mark.parametrize(
    ("quant", "files"),
    {
        "q4_0": "M-Q4B-Q4_0.gguf",
        "Q4_K_M": "M-Q4B-Q4_K_M.gguf",
        "ud-q4_k_m": "M-Q4B-UD-Q4_K_M.gguf",
        "Q2_K_XL": "M-Q4B-UD-Q2_K_XL.gguf",
        "F16": "M-Q4B-F16.gguf",
        "Q6_K": "m.q6_k.gguf",
        "Q5_0": "m_q5_0.gguf",
        "Q3_K_S": "m-Q3_K_S-imatrix.gguf",
        "b-q8_0.gguf": "b-Q8_0.gguf",
        "Q5_K_M": "m-q5_k_m.gguf",
        "m-q5_k_m-00001-of-00002.gguf": "m-q5_k_m-00001-of-00002.gguf m-q5_k_m-00002-of-00002.gguf",
        "tiny": "tiny.gguf",
        "mtp-M-Q4_0.gguf": "mtp-M-Q4_0.gguf",
        "bf16": "BF16/M-BF16-00001-of-00002.gguf BF16/M-BF16-00002-of-00002.gguf",
    }.items(),
)
def test_choosing(quant, files):
    assert choose("repo", REPOSITORY, quant) == files.split()


@pytest.mark.parametrize(
    ("quant", "message"),
    [
        (None, "several GGUF models: BF16, F32, F16, IQ4_XS, .*, tiny.gguf. Choose one, as in repo:BF16$"),
        ("Q4_K", "no GGUF model 'Q4_K'. It has BF16, "),
        ("Q4_1", "no GGUF model 'Q4_1'"),
        ("(", r"no GGUF model '\('"),
        ("Q8_0", "several GGUF models for 'Q8_0': a-Q8_0.gguf, b-Q8_0.gguf"),
        ("F32", "lacks M-F32-00001-of-00002.gguf"),
    ],
)
def test_no_single_choice(quant, message):
    with pytest.raises(ModelError, match=message):
        choose("repo", REPOSITORY, quant)


@pytest.mark.parametrize("piece", ["m.Q8_0.gguf.part1of2", "m.Q8_0.gguf-split-a"])
def test_pieces_must_be_joined(piece):
    with pytest.raises(ModelError, match="Join them"):
        choose("repo", [piece], "Q8_0")


def context(model):
    return open_checkpoint(model).config.integer("max_position_embeddings")


def test_paths_and_folders(tmp_path):
    path = random_gguf(tmp_path, "m-Q4_0.gguf", metadata={"llama.context_length": 40})
    folder = path.parent
    (folder / "mmproj-F16.gguf").touch()
    (folder / "config.json").write_text("{}")
    assert context(path) == context(str(path)) == context(folder) == 40
    random_gguf(tmp_path, "Q8_0/m-Q8_0.gguf", metadata={"llama.context_length": 80})
    assert (context(f"{folder}:q4_0"), context(f"{folder}:Q8_0")) == (40, 80)
    random_model(folder)
    assert (context(folder), context(f"{folder}:Q4_0")) == (512, 40)
    assert context(str(path.rename(tmp_path / "sha256:0a"))) == 40


def test_a_folders_only_model_may_be_in_a_subfolder(tmp_path):
    folder = random_gguf(tmp_path, "Q8_0/m-Q8_0.gguf", metadata={"llama.context_length": 80}).parents[1]
    (folder / "mmproj-F16.gguf").touch()
    assert context(folder) == 80


@pytest.fixture
def parts(tmp_path):
    return sorted(random_gguf(tmp_path, split_max_tensors=8, small_first_shard=True).parent.iterdir())


def test_a_split_model_opens_by_any_part(parts, tmp_path):
    whole = open_checkpoint(random_gguf(tmp_path / "whole"))
    assert len(parts) == 4
    for model in (parts[0], parts[2], parts[0].parent):
        split = open_checkpoint(model)
        assert sorted(split.tensor_names) == sorted(whole.tensor_names)
        for name, shape in (("lm_head.weight", (300, 64)), ("model.norm.weight", (64,))):
            assert split.tensor(name, shape).same_bytes(whole.tensor(name, shape))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda parts: parts[2].unlink(), "00003-of-00004.gguf is missing"),
        (lambda parts: parts[3].write_bytes(b""), "00004-of-00004.gguf is empty"),
        (lambda parts: parts[1].write_bytes(parts[1].read_bytes()[:-99]), "00002-of-00004.gguf is truncated"),
        (lambda parts: parts[1].write_bytes(parts[2].read_bytes()), "is part 3 of 4, but its name"),
        (lambda parts: parts.insert(0, parts[0].rename(parts[0].with_name("m.gguf"))), "is part 1 of 4"),
    ],
)
def test_a_bad_part(parts, damage, message):
    damage(parts)
    with pytest.raises(ModelError, match=message):
        open_checkpoint(parts[0])


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("typo.gguf", "no file typo.gguf"),
        ("models/typo.gguf", "no file models/typo.gguf"),
        ("hf.co/owner/repo:Q4_0", "is an address.* as in owner/repo:Q4_0$"),
        ("https://huggingface.co/owner/repo/tree/main", "as in owner/repo$"),
        ("https://huggingface.co/owner/repo/resolve/main/m.gguf?download=true", "as in owner/repo:m.gguf$"),
        ("s3://bucket/m.gguf", "is an address"),
        ("./typo:Q4_0", r"no folder \./typo\."),
        ("source-gguf/model.gguf:Q4_0", "single GGUF model. Leave out ':Q4_0'"),
        ("source:Q4_0", "has no GGUF model. Leave out ':Q4_0'"),
    ],
)
def test_bad_path(tmp_path, monkeypatch, model, message):
    random_gguf(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ModelError, match=message):
        open_checkpoint(model)
