"""BERT and nomic-bert from GGUF files, named by the gguf package. checks/ has llama.cpp's own conversions."""

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file

from longstride import LLM
from tests.checkpoints.gguf_files import convert as convert_decoder
from tests.checkpoints.gguf_files import write_gguf
from tests.support.encoders import CLS, LIMIT, PIECES, SEP, make_encoder, text_of_length, write_stages
from tests.support.models import random_model
from tests.support.ollama_store import add_model

TEXTS = ["Ab: çd", "?", " ".join(text_of_length(50, seed) for seed in range(3))]


def convert(folder, architecture, pooling, kind=gguf.GGMLQuantizationType.F32):
    settings = {
        "block_count": 2,
        "context_length": LIMIT,
        "embedding_length": 64,
        "feed_forward_length": 96,
        "attention.head_count": 4,
        "attention.layer_norm_epsilon": 0.05,
        "attention.causal": False,
        "pooling_type": int(gguf.PoolingType[pooling.upper()]),
    }
    tokenizer = {
        "model": "bert",
        "tokens": PIECES[:4] + [piece[2:] if piece.startswith("##") else f"▁{piece}" for piece in PIECES[4:]],
        "token_type": [int(gguf.TokenType.CONTROL)] * 4 + [int(gguf.TokenType.NORMAL)] * (len(PIECES) - 4),
        "bos_token_id": CLS,
        "seperator_token_id": SEP,
    }
    metadata = {"general.architecture": architecture}
    metadata |= {f"{architecture}.{key}": value for key, value in settings.items()}
    metadata |= {f"tokenizer.ggml.{key}": value for key, value in tokenizer.items()}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper().replace("-", "_")], 2)
    stored = load_file(folder / "model.safetensors").items()
    tensors = {names.get_name(n, (".weight", ".bias")): x for n, x in stored if not n.startswith("pooler.")}
    return write_gguf(folder.parent / f"{kind.name}.gguf", metadata, tensors, kind)


def embed(model):
    with LLM(model, threads=1) as llm:
        return llm.embed(TEXTS)


@pytest.mark.parametrize(("architecture", "pooling"), [("bert", "cls"), ("nomic-bert", "mean")])
def test_a_file_gives_its_folders_vectors(tmp_path, monkeypatch, architecture, pooling):
    folder = tmp_path / "source"
    make_encoder(folder, architecture.replace("-", "_"), hidden_size=64, intermediate_size=96)
    expected = embed(write_stages(folder, pooling, "Normalize"))
    file = convert(folder, architecture, pooling)
    assert embed(file).tobytes() == expected.tobytes()
    add_model(tmp_path / "store", "library/embedder/latest", file, params={"num_ctx": 8192})
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "store"))
    assert embed("ollama:embedder").tobytes() == expected.tobytes()
    quantised = embed(convert(folder, architecture, pooling, gguf.GGMLQuantizationType.Q8_0))
    assert np.sum(quantised * expected, axis=1).min() > 0.999


def test_qwen3_pools_at_its_end_token_though_the_file_adds_none(tmp_path):
    folder = random_model(tmp_path / "source", model_type="qwen3", tie_word_embeddings=True)
    file = convert_decoder(folder, metadata={"qwen3.pooling_type": int(gguf.PoolingType.LAST)})
    with LLM(write_stages(folder, "lasttoken", "Normalize"), threads=1) as llm:
        expected = llm.embed([f"{text}<|endoftext|>" for text in TEXTS])
    assert embed(file).tobytes() == expected.tobytes()
