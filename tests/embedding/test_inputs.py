"""What `embed` and `rerank` take, cut and refuse."""

import asyncio
import threading
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
import tokenizers

from longstride import LLM, RequestError
from longstride.session.embedding_prompt import prepare_pairs
from longstride.session.embedding_query import RerankQuery
from tests.support.encoders import CLS, LIMIT, PIECES, SEP, text_of_length

LONG = text_of_length(300)


def test_shapes(embedder, reranker):
    one, several = embedder.embed("ab"), embedder.embed(["ab", ""])
    assert (one.shape, several.shape, one.dtype) == ((48,), (2, 48), np.float32)
    assert embedder.embed([]).shape == (0, 48)
    assert reranker.rerank("why", []) == []
    tokens = [CLS, PIECES.index("a"), PIECES.index("##b"), SEP]
    for same in (tokens, np.array(tokens), [tokens], ("AB",), np.array(["ab"])):
        assert embedder.embed(same).tobytes() == one.tobytes()
    assert asyncio.run(embedder.aembed("ab")).tobytes() == one.tobytes()
    best = asyncio.run(reranker.arerank("why", ["a", "b", "c"], top_n=2))
    assert best == reranker.rerank("why", ["a", "b", "c"])[:2]


def test_prompts(embedder):
    for name, prompt in {"query": "ask: ", "document": "read: ", "topic": "about: "}.items():
        expected = embedder.embed(prompt + "ab").tobytes()
        assert embedder.embed("ab", prompt_name=name).tobytes() == expected
        assert embedder.embed("ab", prompt=prompt).tobytes() == expected


def test_fewer_dimensions_are_normalised_again(embedder):
    raw = embedder.embed("ab", normalize=False)
    assert np.linalg.norm(raw) > 2
    assert embedder.embed("ab") == pytest.approx(raw / np.linalg.norm(raw))
    assert embedder.embed("ab", dimensions=8) == pytest.approx(raw[:8] / np.linalg.norm(raw[:8]))


def test_a_long_text_is_cut_only_on_request(embedder, embedder_folder):
    with pytest.raises(
        RequestError, match=rf"\[1\] has 201 tokens, but the model's limit is {LIMIT}"
    ) as raised:
        embedder.embed([LONG[:198], LONG[:199]])
    assert raised.value.code == "context_length_exceeded"
    assert embedder.embed(LONG, truncate=True).tobytes() == embedder.embed(LONG[:198]).tobytes()
    with LLM(embedder_folder, context=50) as short, pytest.raises(RequestError, match=r"is 50.*up to 200"):
        short.embed(LONG)


def test_a_long_pair_is_cut_as_the_tokenizer_would(reranker, reranker_folder):
    with pytest.raises(RequestError, match=r"documents\[0\] and the query have 306 tokens.*200"):
        reranker.rerank("why", [LONG])
    backend = tokenizers.Tokenizer.from_file(str(reranker_folder / "tokenizer.json"))
    backend.enable_truncation(LIMIT)
    texts = [LONG[:length] for length in (1, 98, 99, 100, 150, 196)]
    for query in texts:
        prepared = prepare_pairs(reranker._open.model, RerankQuery(query, texts, truncate=True))
        for ours, document in zip(prepared.inputs, texts, strict=True):
            theirs = backend.encode(query, document)
            assert (ours.tokens().tolist(), ours.first_type_tokens) == (theirs.ids, theirs.type_ids.count(0))


def test_a_query_is_held_once_for_all_its_documents(reranker):
    def held(query):
        tracemalloc.start()
        try:
            prepared = prepare_pairs(reranker._open.model, RerankQuery(query, ["a"] * 500))
            return tracemalloc.get_traced_memory()[0] / len(prepared.inputs)
        finally:
            tracemalloc.stop()

    assert held(LONG[:190]) - held("a") < 190  # a copy would take 4 bytes for each token


def test_tokenising_stops_when_the_caller_has_gone(embedder, monkeypatch):
    tokenizer, seen = embedder._open.model.tokenizer, []
    backend, begun, gone = tokenizer._backend, threading.Event(), threading.Event()

    def encode(texts, **options):
        seen.extend(texts)
        begun.set()
        gone.wait(60)
        return backend.encode_batch_fast(texts, **options)

    async def scenario():
        task = asyncio.create_task(embedder.aembed(["a"] * 1000))
        await asyncio.to_thread(begun.wait, 60)
        task.cancel()
        await asyncio.wait([task])
        gone.set()
        await embedder.aembed("b")  # on the same thread, so the other has ended by now

    monkeypatch.setattr(tokenizer, "_backend", SimpleNamespace(encode_batch_fast=encode))
    asyncio.run(scenario())
    assert 0 < seen.count("a") < 100


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        (["a", None], {}, r"texts\[1\]"),
        (7, {}, "texts"),
        (b"ab", {}, "texts"),
        ([CLS, 999, SEP], {}, "999"),
        ([CLS, 2**70, SEP], {}, "vocabulary"),
        ([5, 6], {}, r"the form \[2, \.\.\., 3\].*check_embedding_ctx_length"),
        ([CLS, SEP], {"prompt_name": "query"}, "only before text"),
        ("a\ud800", {}, "surrogate"),
        ("a", {"dimensions": 49}, "from 1 to 48"),
        ("a", {"dimensions": 0}, "from 1 to 48"),
        ("a", {"truncate": "no"}, "True or False"),
        ("a", {"prompt_name": "title"}, "only query, document, passage, topic"),
        ("a", {"prompt_name": "query", "prompt": "b"}, "not both"),
    ],
)
def test_bad_input(embedder, texts, options, message):
    with pytest.raises(RequestError, match=message):
        embedder.embed(texts, **options)


def test_each_kind_of_model_refuses_the_others_work(embedder, reranker, tiny_folder):
    with pytest.raises(RequestError, match="is an embedding model, and cannot generate text"):
        embedder.complete("a")
    with pytest.raises(RequestError, match="is an embedding model, and cannot rerank"):
        embedder.rerank("a", ["b"])
    with pytest.raises(RequestError, match="is a reranker, and cannot embed"):
        reranker.embed("a")
    with pytest.raises(RequestError, match="not one string"):
        reranker.rerank("a", "b")
    with pytest.raises(RequestError, match="takes no instruction"):
        reranker.rerank("a", ["b"], instruction="c")
    with LLM(tiny_folder) as llm, pytest.raises(RequestError, match="generates text, and cannot embed"):
        llm.embed("a")
