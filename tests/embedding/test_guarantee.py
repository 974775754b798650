"""A vector or a score has the same bits alone, in any batch, and on any machine."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from longstride import LLM, GenerationError, _native
from longstride.engine.packer import Input, Packer
from tests.support.encoders import CLS, FAMILIES, SEP, make_encoder, text_of_length, write_stages

TEXTS = [text_of_length(length) for length in random.Random(0).sample(range(199), 24)]


@pytest.mark.parametrize("family", FAMILIES)
def test_vectors(tmp_path, family, monkeypatch):
    make_encoder(tmp_path, family)
    write_stages(tmp_path, "lasttoken" if family == "qwen3" else "mean", "Normalize")
    with LLM(tmp_path, threads=1) as llm:
        alone = [llm.embed(text).tobytes() for text in TEXTS]
    assert len(set(alone)) == len(TEXTS)
    for seed, isa in enumerate(_native.instruction_sets()):
        monkeypatch.setenv("LONGSTRIDE_ISA", isa)
        order = random.Random(seed).sample(range(len(TEXTS)), len(TEXTS))
        with LLM(tmp_path, threads=1 + seed % 3) as llm:
            vectors = llm.embed([TEXTS[at] for at in order])
        assert [vector.tobytes() for vector in vectors] == [alone[at] for at in order], isa


def test_scores_from_many_threads(reranker):
    documents = [text[:150] for text in TEXTS]
    alone = [reranker.rerank("why", [document])[0].score for document in documents]
    with ThreadPoolExecutor(6) as pool:
        results = pool.map(lambda start: reranker.rerank("why", documents[start:]), range(12))
    for start, rankings in enumerate(results):
        assert {r.index: r.score for r in rankings} == dict(enumerate(alone[start:]))


class Held:
    """A packer on a real program, whose first pass waits until `go` is set. It notes each pass's lengths."""

    def __init__(self, llm):
        real = llm._open.packer
        self.program, self.outputs = real._program, real._program.outputs
        self.passes, self.started, self.go = [], threading.Event(), threading.Event()
        self.packer = Packer(self, 100, real._describe)
        self.submit(2)
        self.started.wait()

    def submit(self, *lengths):
        inputs = [Input((np.array([CLS] * (n - 1) + [SEP], np.int32),), n) for n in lengths]
        return self.packer.submit(inputs)

    def run(self, spans, rows):
        self.passes.append([span.chain for span in spans])
        self.started.set()
        self.go.wait()
        return self.program.run(spans, rows)

    def abandon(self):
        self.go.set()


def test_requests_share_passes_and_take_turns(embedder):
    held = Held(embedder)
    long, dropped, short = held.submit(40, 41, 42, 150), held.submit(9, 9), held.submit(7)
    dropped.cancel()
    held.go.set()
    assert (len(long.result()), len(short.result())) == (4, 1)
    held.packer.close()
    assert held.passes == [[2], [40, 7, 41], [42], [150]]


def test_closing_fails_what_has_not_run(embedder):
    held = Held(embedder)
    waiting = held.submit(5)
    held.packer.close()
    with pytest.raises(GenerationError, match="closed"):
        waiting.result()
