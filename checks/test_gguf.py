"""GGUF against llama.cpp's own vectors, converter, quantiser and perplexity. See docs/gguf.md."""

import math
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy.special import log_softmax

from longstride import machine
from longstride.checkpoints import open_checkpoint
from longstride.checkpoints.gguf_model.container import Container
from longstride.checkpoints.gguf_model.vocabulary import Vocabulary
from longstride.text import Tokenizer
from longstride.text.gguf_tokenizer import read_gguf
from tests.support.engine import all_logits, load

PROSE = Path(__file__).parents[1] / "tests" / "models" / "prose.txt"
CHUNK = 512
SEPARATOR = "\n__ggml_vocab_test__\n"


def folder_in(variable, what):
    if variable not in os.environ:
        pytest.skip(f"set {variable} to {what}")
    return Path(os.environ[variable]).absolute()


def source():
    return folder_in("LLAMA_CPP_SOURCE", "llama.cpp's source folder")


def binary(name):
    return folder_in("LLAMA_CPP_BIN", "the folder of llama.cpp's binaries") / name


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout + done.stderr


def smol(size):
    return open_checkpoint(f"HuggingFaceTB/SmolLM2-{size}-Instruct").folder


def vectors(name):
    path = source() / "models" / f"ggml-vocab-{name}.gguf"
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    ids = [list(map(int, line.split())) for line in Path(f"{path}.out").read_text().splitlines()]
    assert len(texts) == len(ids) > 40
    return path, texts, ids


@pytest.mark.parametrize(
    "name",
    [
        "llama-bpe",
        "llama-spm",
        "qwen2",
        "qwen35",
        "gemma-4",
        "gpt-2",
        "starcoder",
        "refact",
        "deepseek-coder",
        "phi-3",
    ],
)
def test_vectors(name):
    path, texts, ids = vectors(name)
    backend, named, _ = read_gguf(Vocabulary(Container(path).metadata))
    tokenizer = Tokenizer(backend, special_tokens=named)
    assert [tokenizer.encode(text, add_special_tokens=False) for text in texts] == ids
    normalise = backend.normalizer.normalize_str if name == "qwen2" else str
    assert [tokenizer.decode(tokens) for tokens in ids] == list(map(normalise, texts))


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """Finds or makes SmolLM2 in a type. With GGUF_FOLDER set, the files are kept for the next run."""
    folder = Path(os.environ.get("GGUF_FOLDER") or tmp_path_factory.mktemp("gguf")).absolute()
    folder.mkdir(parents=True, exist_ok=True)

    def make(size, quant):
        path, draft = folder / f"{size}-{quant}.gguf", folder / "unfinished"
        if not path.exists():
            if quant in ("BF16", "Q8_0"):
                converter = source() / "convert_hf_to_gguf.py"
                run(sys.executable, converter, smol(size), "--outtype", quant.lower(), "--outfile", draft)
            else:
                run(binary("llama-quantize"), make(size, "BF16"), draft, quant)
            draft.rename(path)
        return path

    return make


@pytest.mark.parametrize("quant", ["Q8_0", "Q4_0", "Q4_K_M"])
@pytest.mark.parametrize("size", ["135M", "1.7B"])
def test_tokens_and_perplexity(converted, size, quant):
    perplexity, path, threads = binary("llama-perplexity"), converted(size, quant), machine.usable_threads()
    model, original = load(path, threads=threads), Tokenizer.from_folder(smol(size))
    for text in (PROSE.read_text(), *vectors("llama-bpe")[1], "<|im_start|>a <repo_name> b"):
        chat = [{"role": "user", "content": text}]
        assert model.tokenizer.encode(text) == original.encode(text)
        assert model.tokenizer.encode_chat(chat) == original.encode_chat(chat)

    # llama.cpp scores the second half of each chunk.
    tokens, scores = model.tokenizer.encode(PROSE.read_text()), []
    for chunk in (tokens[:CHUNK], tokens[CHUNK : 2 * CHUNK]):
        logprobs = log_softmax(all_logits(model, chunk, 128)[CHUNK // 2 : -1].astype(np.float64), axis=1)
        scores += [row[token] for row, token in zip(logprobs, chunk[CHUNK // 2 + 1 :], strict=True)]
    ours = math.exp(-np.mean(scores))
    output = run(
        perplexity, "-m", path, "-f", PROSE, "-c", CHUNK, "--chunks", 2, "-t", threads, "--no-warmup"
    )
    theirs = float(re.search(r"PPL = ([\d.]+)", output)[1])
    print(f"\n{size} {quant}: perplexity {ours:.4f} against {theirs:.4f}, {ours / theirs - 1:+.2%}")
    assert ours == pytest.approx(theirs, rel=0.01)
