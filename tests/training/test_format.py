"""Stored heads. Format 1 is spelled out here, and must load and give these very logits in every release."""

import hashlib
import json
import math
import random

import numpy as np
import pytest
from safetensors.numpy import save_file

from longstride import LLM
from longstride.cache import pages_for
from longstride.errors import ModelError
from longstride.graph import Span
from tests.support.engine import load
from tests.support.models import edit_tensors, random_model

FORMAT_1 = {
    "model_type": "longstride_head",
    "format": 1,
    "target": {
        "name": "tiny",
        "fingerprint": "d2c76e5a089364f94cd89bd4989d8875d38779fae9e2f90876ef903e606c6a8c",
    },
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 24,
    "rope_theta": 10000,
    "sliding_window": 16,
    "shortlist_size": 64,
}
SHAPES = {
    **{f"{name}_norm.weight": (64,) for name in ("token", "state", "attention", "mlp", "output")},
    "fc.weight": (64, 128),
    "fc.bias": (64,),
    **{f"{name}_proj.weight": (48, 64) for name in "qkv"},
    "o_proj.weight": (64, 48),
    "mlp.gate_proj.weight": (96, 64),
    "mlp.up_proj.weight": (96, 64),
    "mlp.down_proj.weight": (64, 96),
}
SHORTLIST = [*range(32, 64), *range(256, 288)]
LOGITS = "2e1b5f34b011ee5f"


def write_head(folder, *, shortlist=SHORTLIST, **changes):
    rng, tensors = random.Random(1), {"shortlist": np.array(shortlist, np.int32)}
    for name, shape in SHAPES.items():
        values = np.frombuffer(rng.randbytes(math.prod(shape)), "i1").reshape(shape) / 512
        tensors[name] = (values + ("norm" in name)).astype(np.float32)
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(FORMAT_1 | changes))
    return folder


def test_format_1_gives_the_same_logits(tiny_folder, tmp_path):
    model, digest = load(tiny_folder, draft=write_head(tmp_path), kv="f16"), hashlib.sha256()
    assert model.head.listed_tokens == SHORTLIST
    text, pages = list(range(40, 80)), range(pages_for(48))
    assert model.program.run([Span(text[:-1], len(text) - 1, (), pages, 1)])
    for depth, token in enumerate((text[-1], 50, 260)):
        assert model.head.run([Span([token], len(text), range(-1, depth - 1), pages, 1, shortlist=[1, 8])])
        digest.update(model.head.logits.array()[0, SHORTLIST].tobytes())
    assert digest.hexdigest()[:16] == LOGITS


@pytest.mark.parametrize("weights", ["q4", "bf16"])
def test_it_serves_its_model_from_any_folder_at_any_precision(tmp_path, weights):
    model = load(random_model(tmp_path / "copy"), draft=write_head(tmp_path / "head"), weights=weights)
    assert model.head is not None


def test_another_model_and_a_fine_tune_are_refused(tmp_path):
    name, tuned = "model.layers.1.self_attn.v_proj.weight", random_model(tmp_path / "tuned")
    edit_tensors(tuned, lambda tensors: tensors | {name: tensors[name] * 1.001})
    for other in (tuned, random_model(tmp_path / "wider", hidden_size=96)):
        with pytest.raises(ModelError, match=r"cannot draft for .*: it was trained for tiny"):
            LLM(other, draft=write_head(tmp_path / "head"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format": 2}, "format 2, and this release reads format 1"),
        ({"target": None}, "target"),
        ({"hidden_size": 32}, "hidden_size"),
        ({"intermediate_size": 64}, "gate_proj"),
        ({"head_dim": 0}, "head_dim"),
        ({"shortlist": [*SHORTLIST[1:], 300]}, "a token that the model lacks"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_head_that_cannot_be_read_says_why(tiny_folder, tmp_path, changes, message):
    with pytest.raises(ModelError, match=message):
        LLM(tiny_folder, draft=write_head(tmp_path, **changes))


def test_a_head_is_no_model(tmp_path):
    with pytest.raises(ModelError, match="--draft"):
        LLM(write_head(tmp_path))
