"""Real embedders and a real reranker, with no options, against sentence-transformers.

This needs `pip install sentence-transformers`, and LLAMA_CPP_SOURCE for GGUF. `-s` shows the figures.
"""

import json
import os
import random
import shutil
import subprocess
import sys
from functools import cache
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download, snapshot_download
from sentence_transformers import CrossEncoder, SentenceTransformer

from longstride import LLM
from tests.support.encoders import make_encoder, write_stages
from tests.support.shared import shared_file

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
EMBEDDERS = [
    MINILM,
    "sentence-transformers/all-mpnet-base-v2",
    "intfloat/e5-small-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
]
ODD = [
    "",
    " ",
    "hi",
    "42",
    "!!!",
    "x = f(y[0])",
    "Café ÜBER 🦊",
    "什么是机器学习",
    " a\n\nb\t",
    "a [SEP] b </s>",
]


@cache
def prompts():
    lines = shared_file("bench/workloads.jsonl").read_text().splitlines()
    return [json.loads(line)["messages"][-1]["content"] for line in lines]


@cache
def texts():
    """Prose, code, JSON and German, from a few words to more than any limit."""
    rng = random.Random(1)
    mixed = [prompt[: rng.choice([20, 50, 100, 200, 600])] for prompt in rng.sample(prompts(), 88)]
    return [*ODD, *mixed, *sorted(prompts(), key=len)[-2:]]


@cache
def reference(name):
    return SentenceTransformer(name, device="cpu").encode(texts(), batch_size=4)


def assert_agrees(model, name, least=0.998, **options):
    with LLM(model, **options) as llm:
        ours, theirs = llm.embed(texts(), truncate=True), reference(name)
    lengths = np.linalg.norm(ours, axis=1), np.linalg.norm(theirs, axis=1)
    cosines = np.sum(ours * theirs, axis=1) / lengths[0] / lengths[1]
    print(f"{model}: least cosine {cosines.min():.5f}, mean {cosines.mean():.5f}")
    assert cosines.min() >= least
    np.testing.assert_allclose(*lengths, rtol=0.03)  # a cosine of 0.998 allows an error of 6%


@pytest.mark.parametrize("name", EMBEDDERS)
def test_embedders(name):
    assert_agrees(name, name)


def converted(folder, kind, file):
    if "LLAMA_CPP_SOURCE" not in os.environ:
        pytest.skip("set LLAMA_CPP_SOURCE to llama.cpp's source folder")
    script = Path(os.environ["LLAMA_CPP_SOURCE"], "convert_hf_to_gguf.py")
    subprocess.run([sys.executable, script, folder, "--outtype", kind, "--outfile", file], check=True)
    return file


# A Q8_0 file's codes are kept as they are, so its outliers cannot be smoothed.
@pytest.mark.parametrize(("kind", "least"), [("f16", 0.998), ("q8_0", 0.9975)])
def test_llama_cpps_conversion(tmp_path, kind, least):
    folder = snapshot_download(MINILM, allow_patterns=["*.json", "vocab.txt", "model.safetensors"])
    file = converted(folder, kind, tmp_path / f"{kind}.gguf")
    assert_agrees(file, MINILM, least, context=256)  # the file states only the 512 positions


def test_llama_cpps_conversion_of_xlm_r(tmp_path):
    """The weights are random. The tokenizer is the real one, which the converter stores in another form."""
    folder = tmp_path / "source"
    make_encoder(folder, "xlm-roberta", vocab_size=250002, hidden_size=32)
    for name in ("tokenizer.json", "tokenizer_config.json", "sentencepiece.bpe.model"):
        shutil.copyfile(hf_hub_download("FacebookAI/xlm-roberta-base", name), folder / name)
    vectors = []
    for model in (write_stages(folder, "mean", "Normalize"), converted(folder, "f32", tmp_path / "f32.gguf")):
        with LLM(model, threads=1) as llm:
            vectors.append(llm.embed(texts(), truncate=True).tolist())
    assert [text for text, ours, theirs in zip(texts(), *vectors, strict=True) if ours != theirs] == []


def test_the_rerankers_order():
    name, rng = "cross-encoder/ms-marco-MiniLM-L6-v2", random.Random(2)
    paragraphs = sorted({line for prompt in prompts() for line in prompt.splitlines() if len(line) > 200})
    peer, worst, swapped = CrossEncoder(name, device="cpu"), 0, []
    with LLM(name) as llm:
        for _ in range(12):
            documents = [paragraph[:500] for paragraph in rng.sample(paragraphs, 10)]
            query = " ".join(documents[0].split()[5:12])
            theirs = peer.predict([(query, document) for document in documents])
            ours = llm.rerank(query, documents)
            assert ours[0].index == theirs.argmax()
            worst = max(worst, *(abs(r.score - theirs[r.index]) for r in ours))
            gaps = (theirs[later.index] - theirs[r.index] for r, later in combinations(ours, 2))
            swapped += [gap for gap in gaps if gap > 0]
    print(f"scores within {worst:.3f}; {len(swapped)} of 540 pairs swap, {max(swapped, default=0):.3f} apart")
    assert max(swapped, default=0) < 0.1  # of scores that run from -12 to 12
