"""Each architecture, converted by llama.cpp's own script, against the folder that it came from."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from longstride.checkpoints import open_checkpoint
from longstride.models import gemma4
from longstride.text import Tokenizer
from tests.checkpoints.gguf_families import ASSISTANT, assert_same_model, assert_same_tensors, write_source
from tests.models.test_architectures import ROPES, make_oracle
from tests.support import decoders, families
from tests.support.engine import all_logits, load
from tests.support.tokens import FIRST_WORD
from tests.text.conftest import build_sentencepiece

UNFUSED_EXPERTS = ("qwen3_moe", "gpt_oss", "lfm2_moe")  # the converter fails if it is asked to fuse them
# The converter has no text-only form of Gemma 4's unified model.
FAMILIES = [variant for variant in families.VARIANTS if "unified" not in variant]
DECODERS = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama 3": ("llama", {"tie_word_embeddings": True, "rope_parameters": ROPES["llama3"]}),
    "mistral": ("mistral", {"sliding_window": None, "head_dim": 32}),
    "qwen2": ("qwen2", {"rope_parameters": ROPES["yarn, own ramp"]}),
    "qwen3": ("qwen3", {"head_dim": 24, "rope_parameters": ROPES["yarn"] | {"attn_factor": 0.8}}),
}
# GGUF has no word for SmolLM3's layers without RoPE, so they are every fourth, as released.
AS_RELEASED = {"smollm3": {"num_hidden_layers": 5, "no_rope_layer_interval": None}}
VARIED = [*decoders.DECODERS, "gpt_oss in MXFP4", "mistral3 with mistral", "mistral3 with ministral3"]
# One process converts all, since its imports take far longer than the work. It knows byte-level
# tokenizers by a hash, so it has to be told what the tiny one is.
CONVERT = """
import json, runpy, sys
from conversion.base import TextModel
TextModel.get_vocab_base_pre = lambda self, tokenizer: "smollm"
script, jobs = sys.argv[1], json.loads(sys.argv[2])
for arguments in jobs:
    sys.argv = [script, *arguments]
    runpy.run_path(script, run_name="__main__")
"""


def convert(jobs):
    """Runs the converter with each list of arguments."""
    source = Path(os.environ["LLAMA_CPP_SOURCE"]).absolute()
    command = [sys.executable, "-c", CONVERT, source / "convert_hf_to_gguf.py", json.dumps(jobs)]
    environment = os.environ | {"PYTHONPATH": f"{source}{os.pathsep}{source / 'gguf-py'}"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-1500:]


def write_varied(name, folder):
    model_type, last = name.split()[0], name.split()[-1]
    if model_type == "mistral3":
        families.save(decoders.make_mistral3(last, tie_word_embeddings=last == "ministral3"), folder)
    else:
        model = decoders.make(model_type, **AS_RELEASED.get(model_type, {}))
        (decoders.save_as_mxfp4 if last == "MXFP4" else families.save)(model, folder)
    if (
        model_type == "granitemoehybrid"
    ):  # transformers respells the layers, and the converter then sees Mamba
        path = folder / "config.json"
        path.write_text(path.read_text().replace('"full_attention"', '"attention"'))


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    if "LLAMA_CPP_SOURCE" not in os.environ:
        pytest.skip("set LLAMA_CPP_SOURCE to llama.cpp's source folder")
    folders, jobs, pieces = {}, [], build_sentencepiece("never")
    for name in (*FAMILIES, ASSISTANT, *DECODERS, *VARIED):
        folder = folders[name] = tmp_path_factory.mktemp("model")
        if name in DECODERS:
            families.save(make_oracle(DECODERS[name][0], **DECODERS[name][1]), folder)
        elif name in VARIED:
            write_varied(name, folder)
        elif name.startswith("gemma4"):
            size = pieces.get_vocab_size()
            write_source(name, folder, vocab_size=size, vocab_size_per_layer_input=size)
            pieces.save(str(folder / "tokenizer.json"))
        elif name == "gemma3":  # as released: the converter stores no pattern of layers, and cuts padding off
            write_source(name, folder, vocab_size=FIRST_WORD, num_hidden_layers=7, layer_types=None)
        else:
            write_source(name, folder)
        named = {"bos_token": "<s>", "eos_token": "</s>"} if name.startswith("gemma4") else {}
        kind = "GPT2Tokenizer" if name == "phi3" else "TokenizersBackend"  # by which it tells Phi-4
        (folder / "tokenizer_config.json").write_text(json.dumps(named | {"tokenizer_class": kind}))
        (folder / "merges.txt").write_text("a b\n")  # GGUF needs one, though no token comes of it
        job = [str(folder), "--outtype", "f32", "--outfile"]
        fused = ["--fuse-qkv"] if name in UNFUSED_EXPERTS else ["--fuse-qkv", "--fuse-gate-up-exps"]
        jobs += [[*job, f"{folder}/plain.gguf"], [*job, f"{folder}/fused.gguf", *fused]]
    convert(jobs)
    return folders


@pytest.fixture(params=["plain.gguf", "fused.gguf"])
def file(request):
    return request.param


@pytest.mark.parametrize("name", FAMILIES)
def test_families(folders, name, file):
    assert_same_model(folders[name] / file, folders[name])
    ours, source = (
        Tokenizer.from_checkpoint(open_checkpoint(p)) for p in (folders[name] / file, folders[name])
    )
    assert ours.base_vocabulary() == source.base_vocabulary()
    assert ours.encode("hi  <think> é</s>EN") == source.encode("hi  <think> é</s>EN")


@pytest.mark.parametrize("name", DECODERS)
def test_decoders(folders, name, file):
    path, tokens = folders[name] / file, random.Random(0).choices(range(270), k=300)
    assert_same_tensors(path, folders[name])
    ours, source = (all_logits(load(model, weights="bf16"), tokens) for model in (path, folders[name]))
    assert np.abs(ours - source).max() <= (0.005 if name == "llama 3" else 0)  # its divisors are rounded


@pytest.mark.parametrize("name", VARIED)
def test_families_that_vary_llama(folders, name, file):
    tokens = random.Random(0).choices(range(256), k=100)
    ours, source = load(folders[name] / file), load(folders[name])
    assert np.array_equal(all_logits(ours, tokens), all_logits(source, tokens))
    assert ours.program.weight_bytes == source.program.weight_bytes


def test_the_assistant(folders, file):
    path, target = folders[ASSISTANT] / file, folders["gemma4"]
    assert_same_tensors(path, folders[ASSISTANT])
    assert load(target / file, draft=path).head is not None
    assert load(target, draft=path).head is not None
    ours, source = (gemma4.read(open_checkpoint(model).config) for model in (path, folders[ASSISTANT]))
    assert ours == source
