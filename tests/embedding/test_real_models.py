"""Real weights, in the default format, against transformers. checks/ has more."""

from pathlib import Path

import numpy as np
import torch
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from longstride import LLM
from longstride.checkpoints import open_checkpoint

PROSE = (Path(__file__).parents[1] / "models/prose.txt").read_text()
QUERY = "How many people live in Berlin?"
DOCUMENTS = [
    "Berlin is well known for its museums.",
    "Berlin has a population of 3.7 million registered inhabitants.",
    "Paris has about two million inhabitants.",
    "Knead the dough for ten minutes.",
    "In 1920, Berlin grew to include many towns around it, and its population doubled.",
]


def oracle(kind, name):
    folder = open_checkpoint(name, progress=False).folder
    return kind.from_pretrained(folder).requires_grad_(False), AutoTokenizer.from_pretrained(folder)


def test_minilm():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    texts = ["", "Café ÜBER 机器 🦊", "x = f(y[0])", *DOCUMENTS, PROSE]
    model, tokenizer = oracle(AutoModel, name)
    with LLM(name, progress=False) as llm:
        assert llm.context == 256  # though its tokenizer's file cuts at 128, and its positions reach 512
        vectors = llm.embed(texts, truncate=True)
        assert llm.embed(texts[3]).tobytes() == vectors[3].tobytes()
    for text, vector in zip(texts, vectors, strict=True):
        inputs = tokenizer(text, truncation=True, max_length=256, return_tensors="pt")
        expected = model(**inputs).last_hidden_state[0].mean(0).numpy()
        assert 0.998 < vector @ expected / np.linalg.norm(expected) < 1.00001


def test_ms_marco():
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    model, tokenizer = oracle(AutoModelForSequenceClassification, name)
    logits = torch.cat([model(**tokenizer(QUERY, d, return_tensors="pt")).logits[0] for d in DOCUMENTS])
    with LLM(name, progress=False) as llm:
        rankings = llm.rerank(QUERY, DOCUMENTS)
    assert [r.index for r in rankings] == logits.argsort(descending=True).tolist()
    np.testing.assert_allclose([r.score for r in rankings], logits.sort(descending=True).values, atol=0.15)
